from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tenfold.launch.overrides import format_overrides

TEXTS = st.text("ab1 \n\\${}'\",=:[]é", max_size=12) | st.sampled_from(["true", "Null", "inf", "1e5", "007", "a-b"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("xy"), inner))


@given(VALUES)
@example("\\${oc.env:HOME} \\boxed{}")
@example("ends with \\")
def test_formatted_value_resolves_to_itself(value):
    (override,) = OverridesParser.create().parse_overrides(format_overrides({"key": value}))
    assert OmegaConf.to_container(OmegaConf.create({"key": override.value()}), resolve=True) == {"key": value}
