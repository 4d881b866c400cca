"""What users have stored keeps working: saved models name our schemas, the inner ones too."""

from pathlib import Path

import torch

import torchroi

STORED = Path(__file__).parents[1] / "stored"


def current_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return {schema.name: schema for schema in schemas if schema.name.startswith("torchroi::")}


def released_schemas():
    return [
        torch._C.parse_schema(line) for line in (STORED / "schemas.txt").read_text().splitlines()
    ]


def test_released_schemas_are_still_served():
    current = current_schemas()
    for released in released_schemas():
        assert current[released.name].is_backward_compatible_with(released), released


def test_every_op_is_recorded():
    assert set(current_schemas()) == {schema.name for schema in released_schemas()}


def test_released_weights_and_scripted_heads_give_their_outputs():
    arguments, expected, weights = torch.load(STORED / "heads-0.1.0.case")
    heads = {
        "box": torchroi.BoxHead(2, 3, [1 / 4, 1 / 8], width=4, pool_size=2),
        "mask": torchroi.MaskHead(2, 3, [1 / 4, 1 / 8], width=2, depth=1, pool_size=2),
    }
    for name, head in heads.items():
        head.load_state_dict(weights[name])
        torch.testing.assert_close(head(*arguments), expected[name])
        scripted = torch.jit.load(STORED / f"{name}-head-0.1.0.pt")
        torch.testing.assert_close(scripted(*arguments), expected[name])
