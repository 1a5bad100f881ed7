# @package _global_
# In 28 steps P(IK) stays near the untuned model's accuracy of 0.6, so at 0.8 nothing would ever be selected.
student: {gamma: 0.6}
