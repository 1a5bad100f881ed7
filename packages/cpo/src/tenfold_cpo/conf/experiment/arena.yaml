# @package _global_
# CharacterArena: models have complete role-play conversations, and a judge ranks them.
defaults:
  - /schema/arena
  - /task: role_play_${scale}
  - arena: ${scale}
  - _self_
