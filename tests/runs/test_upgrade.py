"""A run of format version 1 gains what today's runs have, and keeps all that it had."""

from pathlib import Path
from unittest import mock

import torch

from dkd.distributed.ranks import join
from dkd.runs.folder import RunFolder
from dkd.runs.model_folder import ModelFolder
from dkd.runs.shards import Piece
from dkd.runs.upgrade import add_export_record, upgrade_checkpoint
from tests.conftest import contents
from tests.formats.test_later_keys import unpack


def test_a_version_1_run_gains_an_export_record_a_new_score_and_frozen_weights():
    unpack("translation")
    run = RunFolder(Path("run"))
    model = ModelFolder(run.path)
    before = contents(run.path)
    assert not run.leaves_out_overlap()

    add_export_record(run.path, run.results(), "bleu")
    assert model.exported().step == run.results()["best_step"]

    checkpoint = run.latest_checkpoint(join(), has_frozen_weights=True)
    upgrade_checkpoint(
        checkpoint,
        run.checkpoints,
        join(),
        score_weights=lambda stored: 12.5,
        frozen_weights=lambda stored: {"frozen": Piece.whole(torch.ones(2))},
    )
    assert checkpoint.standing.best_score == model.exported().score == 12.5
    assert "frozen" in run.checkpoints.latest_weight_names()
    assert before.items() < contents(run.path).items()


def test_a_checkpoint_of_today_is_left_alone(finished):
    run = RunFolder(finished.output)
    callback = mock.Mock()
    checkpoint = run.checkpoints.latest(join())
    upgrade_checkpoint(checkpoint, run.checkpoints, join(), score_weights=callback, frozen_weights=callback)
    callback.assert_not_called()
