"""A sweep that an older dkd stored is upgraded in memory as it is opened."""

import json
import shutil
from pathlib import Path

from dkd.sweeps.record import SweepRecord
from dkd.sweeps.upgrade import upgrade_fixed_settings
from tests.launching import ROOT


def test_a_record_of_release_1_gets_its_missing_fields_and_is_not_rewritten():
    shutil.unpack_archive(ROOT / "tests/formats/1/sweep.tar.xz", filter="data")
    stored_bytes = Path("sweep/sweep.json").read_bytes()
    assert not json.loads(stored_bytes).keys() & {"sign", "folder"}

    record = SweepRecord.of(Path("sweep"))

    assert (record.sign, record.folder) == (1, None)
    assert Path("sweep/sweep.json").read_bytes() == stored_bytes


def test_a_newer_record_keeps_its_own_values():
    record = SweepRecord(id="", folder="runs/a", metric="perplexity", sign=-1, method={})
    assert SweepRecord.model_validate_json(record.model_dump_json()).sign == -1


def test_a_new_key_is_filled_in_only_where_it_holds_its_default():
    stored = {"asha": {"after": 3}}
    current = {"asha": {"after": None, "new_at_default": 7, "new_and_changed": 8}}
    upgraded = upgrade_fixed_settings(stored, current, keys_at_default={"asha.after", "asha.new_at_default"})
    assert upgraded == {"asha.after": 3, "asha.new_at_default": 7}
