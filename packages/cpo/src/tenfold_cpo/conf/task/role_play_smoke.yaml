defaults:
  - role_play_laptop
  - _self_

judge: {model: "${task.partner.model}"}
partner: {max_tokens: 8}
