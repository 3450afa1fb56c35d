"""A DataLoader whose workers turn uint8 images into float32 batches for a JAX training step."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from torch.utils.data import DataLoader

import dlpack_bridge as db

SIDE, CLASSES, BATCH, WORKERS, RATE = 128, 4, 64, 2, 2.0


class Pictures:
    """Noise with one brighter quarter, in rows, columns and colours, as a decoder gives them."""

    def __init__(self, count):
        self.count = count
        self.pictures = np.random.default_rng(0).integers(0, 128, (64, SIDE, SIDE, 3), np.uint8)
        for index, picture in enumerate(self.pictures):
            np.split(picture, CLASSES)[index % CLASSES][...] += 100

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        index %= len(self.pictures)
        return self.pictures[index].transpose(2, 0, 1), np.int32(index % CLASSES)


class FloatPictures(Pictures):
    """For the plain loader, which stacks these into PyTorch's shared memory."""

    def __getitem__(self, index):
        picture, label = super().__getitem__(index)
        return picture.astype(np.float32, order="C"), label


def collate(samples):
    """One pass casts the pixels, sorts them by colour, and puts them in shared memory."""
    pictures, labels = map(np.stack, zip(*samples, strict=True))
    return db.share((pictures, labels), dtype={"uint8": "float32"}, order="C")


def shared_to_jax(batch):
    # No worker writes to a batch that it has sent, so JAX need not copy it.
    return db.convert_tree(batch, "jax", assume_no_writes=True)


def plain_to_jax(batch):
    return [jax.dlpack.from_dlpack(x) for x in batch]


@jax.jit
def step(weights, pictures, labels):
    def loss_of(weights):
        rows = pictures.mean(axis=3).reshape(len(labels), -1) / 255 - 0.35
        return -jax.nn.log_softmax(rows @ weights)[jnp.arange(len(labels)), labels].mean()

    loss, slopes = jax.value_and_grad(loss_of)(weights)
    return weights - RATE / SIDE * slopes, loss


def train(name, dataset, collate_fn, to_jax):
    # JAX has threads, which a fork would not copy.
    loader = DataLoader(
        dataset, BATCH, collate_fn=collate_fn, num_workers=WORKERS, multiprocessing_context="spawn"
    )
    weights, skipped = jnp.zeros((3 * SIDE, CLASSES)), 4 * WORKERS
    for count, batch in enumerate(loader, 1):
        weights, loss = jax.block_until_ready(step(weights, *to_jax(batch)))
        if count == skipped:  # the workers have started, and the step is compiled
            start = time.perf_counter()
        end = time.perf_counter()
    print(f"{name:<12}{(count - skipped) * BATCH / (end - start):>10.0f}{loss:>12.6f}")


if __name__ == "__main__":
    images = BATCH * (int(sys.argv[1]) if sys.argv[1:] else 200)
    print("loader        images/s   last loss")
    train("plain", FloatPictures(images), None, plain_to_jax)
    train("with share", Pictures(images), collate, shared_to_jax)
