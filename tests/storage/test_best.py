import errno
import itertools
import os
import shutil
import sys
import threading
from unittest import mock

import pytest

from asyncrl import ConfigError
from asyncrl.storage import atomic
from asyncrl.storage.best import BestModel, score_of
from asyncrl.storage.disk import DiskNeeds
from asyncrl.wire import Score


def score(version):
    return Score(version, "eval", "reward_mean", False, version / 10)


def with_bests(run, *versions):
    best = BestModel(run)
    for version in versions:
        best.candidate(version).mkdir(parents=True)
        (best.candidate(version) / "weights").write_text(str(version))
    best.keep(list(map(score, versions)), ())
    return best


def held(folder):
    assert (folder / "weights").read_text() == str(score_of(folder).version)
    return score_of(folder).version


@pytest.mark.skipif(sys.platform != "linux", reason="it needs renameat2")
def test_best_is_never_missing_while_it_is_replaced(tmp_path):
    best, missing, done = with_bests(tmp_path, 1, 2), [], threading.Event()

    def watch():
        while not done.is_set():
            missing.extend([best.path] * (not best.path.exists()))

    def rename(source, target, real=os.rename):
        real(source, target)
        missing.extend([best.path] * (not best.path.exists()))

    (reader := threading.Thread(target=watch)).start()
    try:
        with mock.patch("os.rename", rename):
            for version in (1, 2, 1):
                best.keep([score(version)], (1, 2))
                assert held(best.path) == version
    finally:
        done.set()
        reader.join()
    assert missing == []


@pytest.mark.parametrize("plain_disk", [False, True], ids=["local", "no links or exchange"])
def test_a_kill_at_any_moment_of_going_back_is_repaired(tmp_path, monkeypatch, plain_disk):
    class Killed(BaseException):
        pass

    if plain_disk:
        monkeypatch.setattr(atomic.ctypes, "CDLL", lambda _: None)
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "no")))
    for moment in itertools.count():
        best, calls = with_bests(tmp_path / str(moment), 2, 4, 6), itertools.count()

        def dying(real, calls=calls, moment=moment):
            def call(*arguments, **options):
                if next(calls) == moment:
                    raise Killed
                return real(*arguments, **options)

            return call

        try:
            with mock.patch("os.rename", dying(os.rename)), mock.patch("shutil.rmtree", dying(shutil.rmtree)):
                best.restore(3)
            break
        except Killed:
            best.restore(3)
        assert (held(best.path), held(best.discarded), best.versions()) == (2, 6, [2])
    assert moment > 8


def test_only_the_best_of_what_restarts_discard_is_kept(tmp_path):
    best = with_bests(tmp_path, 2, 4, 6)
    best.restore(5)
    best.restore(1)
    assert (best.path.exists(), held(best.discarded), best.versions()) == (False, 6, [])


def test_best_outlives_the_loss_of_its_hidden_folder_and_the_reverse(tmp_path):
    best = with_bests(tmp_path, 2)
    for lost in (tmp_path / ".best", best.path):
        shutil.rmtree(lost)
        best.restore(2)
        assert (held(best.path), best.versions()) == (2, [2])


def test_a_users_own_best_folder_is_left_alone(tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/mine").touch()
    BestModel(tmp_path).restore(0)
    assert (tmp_path / "best/mine").exists()
    with pytest.raises(ConfigError, match="which it did not write"):
        BestModel(tmp_path).check_own()


def test_the_disk_estimate_counts_only_the_exports_that_stay(tmp_path):
    warning = DiskNeeds(1, 1 << 60, max_exports=3, best=4).shortfall(tmp_path, 1, 100, 0)
    assert "of checkpoints and 8 x " in warning
