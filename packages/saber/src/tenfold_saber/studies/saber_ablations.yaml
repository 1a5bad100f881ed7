# Which of Saber's parts matter?
overrides: [experiment=saber, compare=none]
arms:
  Saber: {}
  No backtracking:
    overrides: [decoder.backtrack=false]
  No adaptive pace:
    overrides: [decoder.threshold=1]
  Fixed threshold:
    overrides: [decoder.threshold=0.9]
  The paper's formulas:
    overrides: [decoder=saber_paper]
  The Dream variant:
    overrides: [decoder=saber_dream]
baseline: Saber
seeds: [0]
