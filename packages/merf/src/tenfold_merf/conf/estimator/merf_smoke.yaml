defaults:
  - rloo
