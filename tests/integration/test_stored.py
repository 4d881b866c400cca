"""What users have stored keeps working: saved models name our schemas, the inner ones too."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchroi

STORED = Path(__file__).parents[1] / "stored"


class OpsCalled(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.namespaces.add(op.namespace)
        return op(*args, **(kwargs or {}))


def name_of(schema):
    return schema.name, schema.overload_name


def current_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return {name_of(schema): schema for schema in schemas if schema.name.startswith("torchroi::")}


def released_schemas():
    return [
        torch._C.parse_schema(line) for line in (STORED / "schemas.txt").read_text().splitlines()
    ]


def test_released_schemas_are_still_served():
    current = current_schemas()
    for released in released_schemas():
        assert current[name_of(released)].is_backward_compatible_with(released), released


def test_every_op_is_recorded():
    assert set(current_schemas()) == set(map(name_of, released_schemas()))


def test_released_weights_give_their_outputs():
    arguments, expected, weights = torch.load(STORED / "heads-0.1.0.case")
    heads = {
        "box": torchroi.BoxHead(2, 3, [1 / 4, 1 / 8], width=4, pool_size=2),
        "mask": torchroi.MaskHead(2, 3, [1 / 4, 1 / 8], width=2, depth=1, pool_size=2),
    }
    for name, head in heads.items():
        head.load_state_dict(weights[name])
        torch.testing.assert_close(head(*arguments), expected[name])


@pytest.mark.torchscript
@pytest.mark.parametrize("name", ["box", "mask"])
def test_released_scripted_heads_give_their_outputs(name):
    arguments, expected, _ = torch.load(STORED / "heads-0.1.0.case")
    scripted = torch.jit.load(STORED / f"{name}-head-0.1.0.pt")
    torch.testing.assert_close(scripted(*arguments), expected[name])


def unpickled(name):
    return torch.load(STORED / f"{name}-0.1.0.pickle", weights_only=False)


def test_released_pickles_give_their_outputs():
    for module, arguments, expected in unpickled("modules").values():
        torch.testing.assert_close(module(*arguments), expected)


@pytest.mark.torchscript
def test_released_pickles_can_be_scripted():
    for module, arguments, expected in unpickled("modules").values():
        torch.testing.assert_close(torch.jit.script(module)(*arguments), expected)


def test_a_released_accelerated_model_still_runs_on_our_ops():
    pytest.importorskip("torchvision")
    model, arguments, expected = unpickled("accelerated")
    assert len(expected[0]["boxes"]) == 2
    with torch.no_grad(), OpsCalled() as called:
        torch.testing.assert_close(model(*arguments), expected)
    assert called.namespaces == {"aten", "torchroi"}


@pytest.mark.parametrize("name", ["ops", "inner-ops"])
def test_released_exported_programs_give_their_outputs(name):
    arguments, expected = torch.load(STORED / "ops-0.1.0.case")
    program = torch.export.load(STORED / f"{name}-0.1.0.pt2")
    assert ("torchroi._roi_align" in str(program.graph)) == (name == "inner-ops")
    torch.testing.assert_close(program.module()(*arguments), expected)
