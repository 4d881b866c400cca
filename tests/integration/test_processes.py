"""The heads and ops among other processes, threads and training wrappers."""

import copy
import datetime
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import inputs
import op_calls
import pytest
import torch
import torch.distributed as dist

# Imported late, by DistributedDataParallel, this module keeps the process group and its threads
# alive until exit, where they now and then abort the process.
import torch.distributed.nn
from op_checks import moved
from op_records import RECORDS
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchroi

SIDE = 64
TIMEOUT = 120  # seconds; turns a deadlock into a failure
poolings = pytest.mark.parametrize("pooling", ["align", "pool"])


class Detector(nn.Module):
    """Each level has parameters of its own, so an unused level leaves some of them idle."""

    def __init__(self, pooling):
        super().__init__()
        torch.manual_seed(0)
        self.levels = nn.ModuleList(nn.Conv2d(3, 4, stride, stride) for stride in (4, 8))
        options = {"width": 8, "pooling": pooling, "canonical_scale": 48}
        self.box_head = torchroi.BoxHead(4, 3, [1 / 4, 1 / 8], **options)
        self.mask_head = torchroi.MaskHead(4, 3, [1 / 4, 1 / 8], depth=1, **options)

    def forward(self, images, boxes, labels, masks):
        features = [level(images) for level in self.levels]
        logits, deltas = self.box_head(features, [boxes])
        targets = torchroi.crop_masks(masks, boxes, labels, 28)
        mask_loss = torchroi.mask_loss(self.mask_head(features, [boxes]), labels, targets)
        return (logits - 1).square().sum() + (deltas - 1).square().sum() + mask_loss


BOXES = {
    "both levels": [[2, 3, 14, 18], [10, 5, 60, 50], [30, 30, 45, 41]],
    "fine level": [[20, 22, 31, 35]],
    "none": [],
}


def batch(name):
    boxes = torch.tensor(BOXES[name], dtype=torch.float32).view(-1, 4)
    images = inputs.uniform(1, 3, SIDE, SIDE, seed=len(boxes))
    return [images, boxes, torch.arange(len(boxes)), inputs.blobs(len(boxes), SIDE, SIDE)]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def check_averaged_gradients(rank, pooling):
    alone = Detector(pooling)
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    # A parameter left without a gradient makes the step after it fail.
    for names in [("both levels", "none"), ("none", "none"), ("fine level", "both levels")] * 2:
        expected = sum(gradients(alone, alone(*batch(name))) for name in names) / 2
        torch.testing.assert_close(gradients(parallel, parallel(*batch(names[rank]))), expected)


def train_rank(rank, rendezvous):
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", rendezvous, timeout, world_size=2, rank=rank)
    for pooling in ("align", "pool"):
        check_averaged_gradients(rank, pooling)
    gc.collect()  # the wrappers hold the group too
    dist.destroy_process_group()


@pytest.mark.slow
def test_distributed_ranks_with_no_boxes_or_an_unused_level(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_rank, [(tmp_path / "rendezvous").as_uri()], nprocs=2)


@poolings
def test_bfloat16_autocast_stays_close_to_float32(device, pooling):
    model, arguments = Detector(pooling).to(device), moved(batch("both levels"), device)
    expected = gradients(model, model(*arguments))
    pooled_dtypes = []
    for head in (model.box_head, model.mask_head):
        head.pooler.register_forward_hook(lambda *call: pooled_dtypes.append(call[2].dtype))
    with torch.autocast(arguments[0].device.type, torch.bfloat16):
        loss = model(*arguments)
    assert pooled_dtypes == [torch.bfloat16] * 2
    assert loss.dtype == torch.float32
    assert (gradients(model, loss) - expected).norm() < 0.05 * expected.norm()


@poolings
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(pooling, reentrant):
    model, arguments = Detector(pooling), batch("both levels")
    arguments[0].requires_grad_()  # the reentrant form tracks only its inputs
    expected = gradients(model, model(*arguments))
    loss = checkpoint(model, *arguments, use_reentrant=reentrant)
    assert torch.equal(gradients(model, loss), expected)


def every_op(more_boxes, run=op_calls.outputs):
    """Sized so that the kernels use their thread pool."""
    return [
        run(op, op_calls.arguments(op, record.threaded_count + more_boxes, channels=32, side=40))
        for op, record in RECORDS.items()
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_ops_run_in_workers_forked_after_the_parent_used_them():
    # Forward only: PyTorch's autograd refuses to run after a fork once it has served a GPU.
    expected = [every_op(more_boxes) for more_boxes in range(4)]
    loader = DataLoader(
        range(4),
        batch_size=None,
        collate_fn=every_op,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=TIMEOUT,
    )
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


def test_ops_run_in_several_threads_at_once():
    threads = range(4)
    expected = [every_op(thread, op_calls.outputs_and_gradients) for thread in threads]
    together = threading.Barrier(len(threads), timeout=TIMEOUT)

    def run(thread):
        together.wait()
        return every_op(thread, op_calls.outputs_and_gradients)

    with ThreadPoolExecutor(len(threads)) as pool:
        for _ in range(5):
            torch.testing.assert_close(list(pool.map(run, threads)), expected, rtol=0, atol=0)
