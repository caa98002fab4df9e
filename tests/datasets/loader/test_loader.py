import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch._subclasses.fake_tensor import FakeTensorMode

from longtail.datasets.augment import AUGMENTATIONS
from longtail.datasets.images.image_files import ImageFiles
from longtail.datasets.loader import streaming
from longtail.datasets.loader.loader import Loader
from longtail.datasets.mixing import MIXES
from longtail.datasets.splits import Split
from longtail.datasets.views import View

MIX_NAMES = [None, *MIXES]


def make_noise_split(counts, height=16, width=16):
    labels = np.repeat(np.arange(len(counts)), counts)
    return Split(np.random.default_rng(0).integers(256, size=(len(labels), height, width, 3), dtype=np.uint8), labels)


def load_batches(loader, mix=None, augment="none", **options):
    mix = mix and MIXES[mix](np.bincount(loader.labels), 10)
    options = {"seed": 0, "epoch": 1, "batch_size": 16} | options
    return [batch for (batch,) in loader.iter_training_batches([View(AUGMENTATIONS[augment], mix)], **options)]


def assert_equal(batches, expected):
    for batch, expected_batch in zip(batches, expected, strict=True):
        torch.testing.assert_close(batch, expected_batch, rtol=0, atol=0, check_device=False)


def concatenate_labels(batches):
    return torch.cat([batch.labels for batch in batches]).numpy()


@pytest.fixture
def files(tmp_path):
    """The same split in memory and as files."""
    split = make_noise_split([30, 8, 3])
    paths = [str(tmp_path / f"{index}.png") for index in range(len(split.labels))]
    for image, path in zip(split.images, paths, strict=True):
        Image.fromarray(image).save(path)
    return split, Split(ImageFiles(paths, 16), split.labels)


@pytest.mark.slow
@settings(max_examples=40)
@given(count=st.integers(1, 60), batch_size=st.integers(1, 70), world_size=st.integers(1, 5))
def test_epoch_contains_each_image_once_with_correct_label(count, batch_size, world_size):
    split = make_noise_split([1] * count, 3, 5)
    loader = Loader(split, "cpu")
    batches = load_batches(loader, batch_size=batch_size)
    assert [len(batch.images) for batch in batches] == [
        min(batch_size, remaining) for remaining in range(count, 0, -batch_size)
    ]
    assert sorted(concatenate_labels(batches)) == list(range(count))
    assert all(np.array_equal(batch.images, split.images[batch.labels.numpy()]) for batch in batches)
    assert all(batch.shares is None for batch in batches)
    for rank, expected in enumerate(np.array_split(split.images, world_size)):
        test_batches = list(loader.iter_test_batches(batch_size, rank, world_size))
        assert [image.tolist() for batch in test_batches for image in batch] == expected.tolist()
        assert all(0 < len(batch) <= batch_size for batch in test_batches)


def test_batches_depend_only_on_seed_and_epoch():
    split, options = make_noise_split([30, 10]), {"augment": "autoaugment", "mix": "cmo"}
    loader = Loader(split, "cpu")
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    epochs = [load_batches(loader, seed=seed, epoch=epoch, **options) for seed in (1, 2) for epoch in (1, 2)]
    assert len({batches[0].images.numpy().tobytes() for batches in epochs}) == 4
    assert_equal(load_batches(Loader(split, "cpu"), seed=2, epoch=2, **options), epochs[-1])
    assert np.array_equal(split.images, make_noise_split([30, 10]).images)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_resampling_by_inverse_counts_balances_the_classes():
    counts = np.array([900, 90, 10])
    loader = Loader(make_noise_split(counts, 2, 2), "cpu")
    epochs = [
        concatenate_labels(load_batches(loader, epoch=epoch, sampling_weights=1 / counts)) for epoch in range(1, 6)
    ]
    assert [len(labels) for labels in epochs] == [1000] * 5
    assert np.bincount(np.concatenate(epochs)) / 5000 == pytest.approx([1 / 3] * 3, abs=0.03)
    assert len({labels.tobytes() for labels in epochs}) == 5


@pytest.mark.slow
@pytest.mark.parametrize("mix", MIX_NAMES)
@pytest.mark.parametrize("augment", AUGMENTATIONS)
def test_batches_are_independent_of_chunk_size(augment, mix):
    loader = Loader(make_noise_split([60, 15], 17, 24), "cpu")
    expected = load_batches(loader, mix, augment=augment)
    assert all(batch.images.is_contiguous() and batch.images.dtype == torch.uint8 for batch in expected)
    for loader.chunk_bytes in (1, 40_000):
        assert_equal(load_batches(loader, mix, augment=augment), expected)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(4, 40), st.integers(1, 12), st.sampled_from(MIX_NAMES))
def test_views_share_images_unless_they_have_sampling_weights(count, batch_size, mix):
    split = make_noise_split([1] * count, 8, 9)
    loader, unaugmented_view = Loader(split, "cpu"), View(AUGMENTATIONS["none"])
    default_view = View(AUGMENTATIONS["crop_flip"], mix and MIXES[mix]([1] * count, 10))
    resampled_view = unaugmented_view._replace(sampling_weights=np.arange(count) % 2)
    equal_weights_view = unaugmented_view._replace(sampling_weights=resampled_view.sampling_weights.copy())
    views = [default_view, default_view, unaugmented_view, resampled_view, equal_weights_view]
    steps = loader.iter_training_batches(views, seed=0, epoch=1, batch_size=batch_size)
    first, second, unaugmented, resampled, resampled_again = zip(*steps, strict=True)

    assert_equal(first, load_batches(loader, mix, "crop_flip", batch_size=batch_size))
    assert not all(
        torch.equal(first_batch.images, second_batch.images)
        for first_batch, second_batch in zip(first, second, strict=True)
    )
    for first_batch, second_batch, unaugmented_batch in zip(first, second, unaugmented, strict=True):
        assert (
            torch.atleast_2d(first_batch.labels)[0].tolist()
            == torch.atleast_2d(second_batch.labels)[0].tolist()
            == unaugmented_batch.labels.tolist()
        )
    assert_equal(resampled, resampled_again)
    assert (concatenate_labels(resampled) % 2 == 1).all()
    assert np.array_equal(torch.cat([batch.images for batch in resampled]), split.images[concatenate_labels(resampled)])


@pytest.mark.slow
@pytest.mark.parametrize("mix", MIX_NAMES)
def test_loading_does_not_synchronize_with_device(mix):
    loader = Loader(make_noise_split([300, 100]), "cpu")
    with FakeTensorMode() as mode:  # raises at any use of a tensor's values on the host
        loader.images = mode.from_tensor(loader.images)
        mode.allow_non_fake_inputs = True
        assert len(load_batches(loader, mix, augment="autoaugment")) == 25


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mix": "cmo", "sampling_weights": np.arange(1, 4)}])
def test_streamed_training_batches_match_in_memory(files, options, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_TASK_BYTES", 5 * 16 * 16 * 3)
    in_memory, streamed = (Loader(split, "cpu") for split in files)
    streamed.chunk_bytes = 1
    state = torch.get_rng_state()
    assert_equal(*(load_batches(loader, augment="autoaugment", **options) for loader in (streamed, in_memory)))
    assert torch.equal(torch.get_rng_state(), state)


def test_streamed_test_batches_match_in_memory(files):
    in_memory, streamed = (Loader(split, "cpu") for split in files)
    assert_equal(streamed.iter_test_batches(8, 1, 2), in_memory.iter_test_batches(8, 1, 2))
    assert list(streamed.iter_test_batches(8, 49, 50)) == []


def test_corrupt_file_raises_short_error_with_path(files, tmp_path):
    (tmp_path / "7.png").write_bytes(b"no image")
    with pytest.raises(ValueError, match=r"7\.png") as error_info:
        load_batches(Loader(files[1], "cpu"))
    assert len(str(error_info.value).splitlines()) <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(32, 32), (21, 40)])
@pytest.mark.parametrize("mix", MIX_NAMES)
@pytest.mark.parametrize("augment", AUGMENTATIONS)
def test_cuda_batches_match_cpu_without_synchronizing(augment, mix, size):
    split, options = make_noise_split([900, 100], *size), {"augment": augment, "batch_size": 128}
    loader = Loader(split, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            batches = load_batches(loader, mix, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(batch.images.is_cuda and batch.labels.is_cuda for batch in batches)
    assert_equal(batches, load_batches(Loader(split, "cpu"), mix, **options))


@pytest.mark.gpu
def test_cuda_batches_match_cpu_with_deterministic_algorithms():
    split = make_noise_split([900, 100], 32, 32)
    torch.use_deterministic_algorithms(True)
    try:
        batches = load_batches(Loader(split, "cuda"), "cmo", augment="autoaugment")
    finally:
        torch.use_deterministic_algorithms(False)
    assert_equal(batches, load_batches(Loader(split, "cpu"), "cmo", augment="autoaugment"))


@pytest.mark.gpu
def test_streamed_cuda_batches_match_cpu(files):
    in_memory, streamed = Loader(files[0], "cpu"), Loader(files[1], "cuda")
    assert_equal(*(load_batches(loader, "mixup", augment="crop_flip") for loader in (streamed, in_memory)))
    assert_equal(streamed.iter_test_batches(8), in_memory.iter_test_batches(8))
