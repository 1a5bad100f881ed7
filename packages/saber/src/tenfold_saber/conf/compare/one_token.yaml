defaults:
  - /decoder@confidence_1: schedule
