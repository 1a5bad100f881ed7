# The other losses on the same weak labels.
overrides: [experiment=selective_w2sg]
arms:
  Selective: {}
  Naive:
    overrides: [student=naive]
  Auxiliary confidence:
    overrides: [student=confidence]
  Product:
    overrides: [student=product]
  Confidence window:
    overrides: [student=window]
  Entropy:
    overrides: [student=entropy]
  Reverse KL:
    overrides: [student=naive, student.divergence=reverse_kl]
  Jensen-Shannon:
    overrides: [student=naive, student.divergence=jensen_shannon]
baseline: Naive
