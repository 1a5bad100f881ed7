# Sokoban with image observations. It needs a vision-language model.
defaults:
  - sokoban
  - _self_

view: image
