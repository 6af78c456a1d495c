import pytest
import torch
import transformers

from tests import models
from tests.integrations.checkpoints import (
    ENCODER_CONFIG,
    create_sentences,
    create_tokenizer,
    save_checkpoint,
    write_jsonl,
)


def test_prune_and_eval_read_image_directory(run_cli, tmp_path):
    image = pytest.importorskip("PIL.Image")
    model, model_directory, image_directory = (
        models.create_model("vit")[0].eval(),
        tmp_path / "vit",
        tmp_path / "image_directory",
    )
    model.config.id2label = {0: "tabby cat, tabby", 1: "dog"}
    model.save_pretrained(model_directory)
    (model_directory / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    pixels = torch.randint(256, (10, 16, 16, 3), dtype=torch.uint8)
    predictions = model(pixels.permute(0, 3, 1, 2) / 127.5 - 1).logits.argmax(-1).tolist()
    for index, prediction in enumerate(predictions):
        directory = image_directory / ["Tabby_Cat", "dog"][prediction ^ (index < 3)]
        directory.mkdir(parents=True, exist_ok=True)
        image.fromarray(pixels[index].numpy()).convert("RGBA").save(directory / f"{index}.PNG")
    (directory / "._0.png").write_text("a resource fork")
    assert run_cli("eval", model_directory, "--data", image_directory)["accuracy"] == 0.7
    result = run_cli(
        "prune", model_directory, "--out", tmp_path / "out", "--data", image_directory, "--distill-steps", 2
    )
    assert result["data"]["windows"] == 32
    assert result["agreement"] in (0, 0.5, 1)
    assert run_cli("inspect", tmp_path / "out")["ok"]
    assert "accuracy" in run_cli("eval", tmp_path / "out", "--data", image_directory)
    (directory / "broken.jpg").write_text("not an image")
    for data, message in [
        ([], "directory of images"),
        (["--data", model_directory], "no images"),
        (["--data", image_directory], "broken.jpg"),
    ]:
        assert message in run_cli("prune", model_directory, "--out", tmp_path / "other", *data, exit_code=2)


def test_prune_reads_audio_directory(run_cli, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    model_directory = save_checkpoint(tmp_path / "whisper", "whisper", torch.float16)
    transformers.WhisperFeatureExtractor(8, 2000, 100, 1, 200).save_pretrained(model_directory)
    for index, rate in enumerate([2000, 8000, 11025, 44100, 2000]):
        soundfile.write(tmp_path / f"{index}.wav", torch.randn(rate // 2, 1 + index % 2).numpy() / 9, rate)
    result = run_cli("prune", model_directory, "--out", tmp_path / "out", "--data", tmp_path, exit_code=None)
    assert sum(row["error"] is not None for row in result["weights"]) == 18
    assert result["quality"][0]["measure"] == "word error rate to the dense model"
    assert not any("no data reached" in note for row in result["weights"] for note in row["notes"])


def _write_image_records(directory, count=10):
    image = pytest.importorskip("PIL.Image")
    for index, pixels in enumerate(torch.randint(256, (count, 16, 16, 3), dtype=torch.uint8)):
        image.fromarray(pixels.numpy()).save(directory / f"{index}.png")
    records = [
        {"image": f"{index}.png", "question": question} for index, question in enumerate(create_sentences(count))
    ]
    return write_jsonl(directory / "records.jsonl", records)


def test_prune_calibrates_vision_language_model_on_images_and_keeps_processor(run_cli, tmp_path):
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **ENCODER_CONFIG)
    language = transformers.LlamaConfig(vocab_size=65, **ENCODER_CONFIG)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=language, image_token_index=64, vision_feature_layer=-1
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(model_directory := tmp_path / "dense")
    images = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    tokenizer = create_tokenizer(extra_special_tokens={"image_token": "<image>"})
    transformers.LlavaProcessor(images, tokenizer, patch_size=8).save_pretrained(model_directory)
    result = run_cli(
        "prune", model_directory, "--out", tmp_path / "out", "--data", _write_image_records(tmp_path, 5), exit_code=None
    )
    assert result["task"] == "images with text"
    assert any("vision_tower" in row["name"] and row["error"] for row in result["weights"])
    assert not any("no data reached" in note for row in result["weights"] for note in row["notes"])
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").patch_size == 8


def test_prune_evaluates_image_features_by_cosine_similarity(run_cli, tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=16, patch_size=4, **ENCODER_CONFIG)).save_pretrained(
        model_directory := tmp_path / "dense"
    )
    (model_directory / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    [quality] = run_cli("prune", model_directory, "--out", tmp_path / "out", "--data", _write_image_records(tmp_path))[
        "quality"
    ]
    assert quality["measure"] == "cosine"
    assert 0.9 < quality["after"] < 1


def test_transcript_of_truncated_audio_is_refused(run_cli, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    model_directory = save_checkpoint(tmp_path / "whisper", "whisper")
    transformers.WhisperFeatureExtractor(8, 2000, 100, 1, 200).save_pretrained(model_directory)
    soundfile.write(tmp_path / "long.wav", torch.zeros(31 * 2000).numpy(), 2000)
    data_path = write_jsonl(tmp_path / "data.jsonl", [{"audio": "long.wav", "text": "w1"}])
    assert "split the clip" in run_cli("eval", model_directory, "--data", data_path, exit_code=2)
