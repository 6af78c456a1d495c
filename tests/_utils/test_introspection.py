"""Heap and call stack scans."""

import weakref

from astra_fx._utils.introspection import Caller, find_calling_instance, find_instances, iterate_callers


class Trainer:
    def fit(self, callback):
        return callback()


class CustomTrainer(Trainer):
    pass


def test_find_instances_yields_subclass_instances_and_skips_dead_proxies():
    proxies, trainer = [weakref.proxy(Trainer())], CustomTrainer()
    assert list(find_instances(Trainer)) == [trainer]
    assert type(proxies[0]) is weakref.ProxyType


def test_iterate_callers_starts_at_the_iterating_function():
    callers = Trainer().fit(lambda: list(iterate_callers()))
    assert callers[:2] == [Caller(__name__, "<lambda>"), Caller(__name__, "fit")]


def test_find_calling_instance_requires_the_package_class_and_method():
    trainer, package = CustomTrainer(), __name__.partition(".")[0]
    assert trainer.fit(lambda: find_calling_instance(package, "Trainer", "fit")) is trainer
    assert trainer.fit(lambda: find_calling_instance("lightning", "Trainer", "fit")) is None
    assert trainer.fit(lambda: find_calling_instance(package, "Tuner", "fit")) is None
    assert trainer.fit(lambda: find_calling_instance(package, "Trainer", "train")) is None
