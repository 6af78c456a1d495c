"""`sparsify` under Lightning."""

import pytest
import torch
import torch.nn.functional as F

import astra_fx
from tests import models, utils

lightning = pytest.importorskip("lightning")
callbacks = lightning.pytorch.callbacks


class RegressionModule(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.lr, self.batch_size = net, 1e-2, 2

    def training_step(self, batch, index):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", float(self.global_step), batch_size=1)  # Each evaluation is worse than the one before.

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)

    def train_dataloader(self):
        return torch.utils.data.DataLoader([models.create_batch(step) for step in range(5)], batch_size=None)

    val_dataloader = train_dataloader


def create_trainer(directory, **options):
    logging_options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(max_epochs=10, accelerator="cpu", default_root_dir=directory, **logging_options, **options)


@pytest.mark.parametrize(
    ("create_model", "start_mode"), [(models.create_mlp, "search"), (models.create_trained_mlp, "one shot")]
)
@pytest.mark.parametrize("mode", ["plain", "bf16-mixed", "compiled"])
def test_sparsify_trains_under_lightning(tmp_path, create_model, start_mode, mode):
    model = astra_fx.sparsify(RegressionModule(create_model()))
    torch.compiler.reset()
    fitted = torch.compile(model, backend="eager") if mode == "compiled" else model
    create_trainer(tmp_path, precision=mode if mode == "bf16-mixed" else 32).fit(fitted)
    assert model.net[0].search.steps == 50
    assert utils.get_start_modes(model) == [start_mode] * 2
    assert astra_fx.verify(model)


@pytest.mark.parametrize("stopping", [{"patience": 1}, {"stopping_threshold": 1e9}])
@pytest.mark.parametrize("top_k", [1, 3])
def test_lightning_selects_only_sparse_checkpoint_as_best(tmp_path, stopping, top_k):
    checkpoint_callback = callbacks.ModelCheckpoint(monitor="loss", save_top_k=top_k)
    trainer = create_trainer(tmp_path, callbacks=[checkpoint_callback, callbacks.EarlyStopping("loss", **stopping)])
    trainer.fit(astra_fx.sparsify(RegressionModule(models.create_mlp())))
    assert astra_fx.verify(torch.load(checkpoint_callback.best_model_path, weights_only=True)["state_dict"])
    assert trainer.global_step == (45 if "patience" in stopping else 40)
    assert len(list(tmp_path.rglob("*.ckpt"))) == top_k


@pytest.mark.parametrize("trial", ["lr_find", "scale_batch_size", "fast_dev_run"])
def test_lightning_trial_does_not_advance_search(tmp_path, trial):
    model, trainer = astra_fx.sparsify(RegressionModule(models.create_mlp())), create_trainer(tmp_path)
    if trial == "fast_dev_run":
        create_trainer(tmp_path, fast_dev_run=True).fit(model)
    else:
        options = {"update_attr": False, "num_training": 30} if trial == "lr_find" else {"max_trials": 2}
        getattr(lightning.pytorch.tuner.Tuner(trainer), trial)(model, **options)
    assert model.net[0].weight.all()
    trainer.fit(model)
    assert (model.net[0].search.steps, model.net[0].search.state.step_count) == (50, 50)
    assert utils.get_start_modes(model) == ["search"] * 2
