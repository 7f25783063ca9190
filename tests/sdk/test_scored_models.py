from dkd.api import ModelInfo


def test_a_second_copy_of_the_weights_does_not_count_towards_the_size(tmp_path):
    (tmp_path / "consolidated.safetensors").write_bytes(bytes(31))
    assert ModelInfo.bytes_on_disk(tmp_path) == 31

    for name, size in {"model-1.safetensors": 10, "model-2.safetensors": 20, "pytorch_model.bin": 32}.items():
        (tmp_path / name).write_bytes(bytes(size))
    assert ModelInfo.bytes_on_disk(tmp_path) == 30
