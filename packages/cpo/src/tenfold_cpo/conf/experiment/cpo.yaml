# @package _global_
# Comparative Policy Optimization: role play, with a judge that scores each group of replies at once.
defaults:
  - /kind/rl
  - cpo: ${scale}
  - _self_
  - override /schema: cpo
  - override /rollout: mid_conversation
  - override /reward: comparative

estimator: {ddof: 0}
loss: {mean: turn, dual_clip: null}
arena:
  rival:
    model: ${model.name}
    precision: ${model.precision}
    context: ${model.context}
    template: ${model.template}
    max_tokens: ${sampling.max_tokens}

logger:
  show: [train/score, train/reward, judge/spread, train/response_tokens, eval/score, validation/score]

panels:
  Judge:
    Win rate over the starting model: [arena/win_rate]
    Spread of a group's scores: [judge/spread]
    Length penalty: [train/length_penalty]
    Groups without a verdict: [judge/dropped_groups]
    Calls in a step: [cost/judge_calls, cost/judge_cached, cost/judge_failures, cost/judge_conflicts]
