# @package _global_
# Selective weak-to-strong: a strong student uses its own label where P(IK) is high, and else a smoothed weak label.
defaults:
  - /schema/selective_w2sg
  - /student: selective
  - selective_w2sg: ${scale}
  - _self_

logger:
  show: [eval/score]

panels:
  Student:
    Loss: [train/loss]
    Share that it knows: [labels/known]
    Accuracy of the labels: [labels/weak_accuracy, labels/target_accuracy]
    Gradient norm: [train/grad_norm]
