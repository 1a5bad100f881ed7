"""From overrides to a composed config, and from that to a finished run directory."""
