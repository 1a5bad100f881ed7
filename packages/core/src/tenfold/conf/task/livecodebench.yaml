# Contest problems (Jain et al., 2024): the four files of release 4.
defaults:
  - code
  - _self_

layout: livecodebench
hub: {name: livecodebench/code_generation_lite, test: "test.jsonl,test[234].jsonl"}
sandbox: {seconds: 6}
