"""Pickles name functions and classes by the module that held them when they were written."""

import pickle

import torch
from paths import FIXTURES
from placement import run_python

import gpuops.hf  # noqa: F401
from gpuops import _stored_names


def test_every_public_name_unpickles_before_any_import():
    result = run_python(
        f"""
        import operator, pathlib, pickle
        stored = pickle.loads(pathlib.Path({str(FIXTURES / "public_names.pickle")!r}).read_bytes())
        import gpuops
        print(sum(value is operator.attrgetter(name)(gpuops) for name, value in stored.items()))
        """
    )
    assert result.stdout == "31\n", result.stderr


def test_a_pickled_cache_from_make_cache_loads():
    stored = torch.load(FIXTURES / "transformers_cache.pt", weights_only=False)
    assert stored["cache"].get_seq_length() == 5
    assert torch.equal(stored["cache"].layers[0].keys, stored["keys"])


def test_new_pickles_use_the_stored_names():
    for stored, (_, names) in (_stored_names.STORED | _stored_names.STORED_BY_HF).items():
        for name in names:
            reference = f"c{stored}\n{name}\n".encode()
            assert pickle.dumps(pickle.loads(reference + b"."), 0).startswith(reference)
