# A file that experiment=repair_set wrote.
defaults:
  - code
  - _self_

layout: repair_set
sandbox: {seconds: 14, memory_mb: 8192}
