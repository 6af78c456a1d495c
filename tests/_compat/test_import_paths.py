import importlib
import pickle

import pytest

from astra_fx._compat.import_paths import _LEGACY_PATHS


@pytest.mark.parametrize("module_name", _LEGACY_PATHS)
def test_legacy_module_resolves_only_its_listed_names(module_name):
    module = importlib.import_module(module_name)
    for name, target in _LEGACY_PATHS[module_name].items():
        if target:
            assert getattr(module, name).__name__ == target.partition(":")[2]
    with pytest.raises(AttributeError, match="only for stored pickles"):
        module.unlisted_name  # noqa: B018


def test_pickle_of_unfinished_search_raises_with_upgrade_step():
    with pytest.raises(pickle.UnpicklingError, match="save the state_dict"):
        pickle.loads(b"castra_fx.runtime.modules\nSparseModule\n.")
