# Functions that use libraries, which must be installed (Zhuo et al., 2024). task.path may be BigCodeBench-R.
defaults:
  - code
  - _self_

layout: bigcodebench
hub: {name: bigcode/bigcodebench, test: v0.1.4}
sandbox: {seconds: 60, memory_mb: 8192, preload: [unittest.mock, numpy, pandas, matplotlib.pyplot]}
