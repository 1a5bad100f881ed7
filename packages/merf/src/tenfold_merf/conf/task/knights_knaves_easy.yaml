# Eight two-person puzzles with many different names, which is what a 135M model can learn in minutes.
defaults:
  - knights_knaves
  - _self_

people: [2]
test_people: [2]
forms: [conjunction, disjunction]
train_puzzles: 8
namings: 24
renamed_tests: true
choose: true
