# Questions with lettered options. The multiple-choice benchmarks extend this config.
defaults:
  - qa
  - _self_

options: options
system: Think the question through, and end with the letter of the right option inside \boxed{}.
