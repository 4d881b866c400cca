"""Every public op has a record, and what is generated from the records is up to date."""

import feature_table
import torch
from campaign.bad_calls import valid_arguments
from op_records import RECORDS

import torchroi


def registered_ops():
    names = torch._C._dispatch_get_all_op_names()
    ours = [name.removeprefix("torchroi::") for name in names if name.startswith("torchroi::")]
    return {name.partition(".")[0] for name in ours}


def test_every_public_op_has_a_record():
    public = {op for op in registered_ops() if not op.startswith("_")}
    assert set(RECORDS) == public, "each public op needs a record in tests/op_records"
    assert public <= set(torchroi.__all__)


def test_the_records_calls_reach_every_op_for_the_campaign_to_spoil():
    assert set(valid_arguments()) == registered_ops()


def test_the_feature_table_is_the_generated_one():
    page = feature_table.PAGE.read_text(encoding="utf-8")
    assert page == feature_table.generated_page(), "run: python tests/feature_table.py"
