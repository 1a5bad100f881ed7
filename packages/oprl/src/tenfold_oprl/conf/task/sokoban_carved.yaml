# The paper's rooms and turn limit, as text.
defaults:
  - sokoban
  - _self_

rooms: 20000
max_moves: 15
turns: 15
view: grid
history: 2
think: true
