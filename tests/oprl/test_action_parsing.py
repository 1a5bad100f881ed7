from tenfold_oprl.action_parsing import extract_last_action


def test_truncated_reply_has_no_action_inside_reasoning():
    replies = ["<think>maybe <action>up</action> or", "<think>so</think><action>up</action> and"]
    assert [extract_last_action(reply, truncated=True) for reply in replies] == [None, "up"]
