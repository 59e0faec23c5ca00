"""Four processes on gloo, started once, that run a test's functions together."""

import io
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import traceback
from datetime import timedelta
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch.distributed import run

PROCESSES, PATIENCE_SECONDS = 4, 600
# One import serves all the processes, except that CUDA does not survive a fork.
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("pytest", "tilewright.cli", "tilewright.checkpoints.filling", "torch.distributed.run"),
        *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
    ]
)


def preload():
    """Triton reads TRITON_INTERPRET as it is imported, so this goes before a test may unset it."""
    if CONTEXT.get_start_method() == "forkserver":
        multiprocessing.forkserver.ensure_running()


def _launch(words, output):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    options += ["--start-method", CONTEXT.get_start_method().removesuffix("server"), "--run-path"]
    run.main([*options, find_spec("tilewright.__main__").origin, *words])


def torchrun(words, output):
    """What the command prints on two CPU ranks. They are forked, to spare their imports."""
    (launcher := CONTEXT.Process(target=_launch, args=(words, output))).start()
    launcher.join(PATIENCE_SECONDS)
    launcher.terminate()
    assert launcher.exitcode == 0
    return output.read_text()


def _serve(rank, rendezvous, pipe):
    torch.set_num_threads(1)
    patience = timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group("gloo", f"file://{rendezvous}", patience, PROCESSES, rank)
    # The last ranks, so that a rank in a group is not the process's own.
    members = {count: [*range(PROCESSES - count, PROCESSES)] for count in range(1, PROCESSES + 1)}
    groups = {count: dist.new_group(ranks, patience) for count, ranks in members.items()}
    while message := pipe.recv_bytes():
        try:
            count, function, args, options = pickle.loads(message)
            os.environ.pop("TRITON_INTERPRET", None)
            answer = function(groups[count], *args, **options), None
        except BaseException:
            answer = None, traceback.format_exc()
        torch.save(answer, saved := io.BytesIO())  # Pickling alone does not keep fp8.
        pipe.send_bytes(saved.getvalue())


class Pool:
    """After a failure the processes are started anew, since some may be waiting for the others."""

    def __init__(self, folders):
        self.folders, self.workers = folders, []

    def _start(self):
        rendezvous = self.folders.mktemp("ranks") / "rendezvous"
        for rank in range(PROCESSES):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(rank, rendezvous, theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers.clear()

    def __call__(self, count, function, *args, **options):
        """`function(group, *args, **options)` on each of `count` ranks. Returns their results."""
        if not self.workers:
            self._start()
        pipes, results = [pipe for _, pipe in self.workers[-count:]], {}
        try:
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps((count, function, args, options)))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
                assert ready, "no rank answers"
                saved = io.BytesIO(ready[0].recv_bytes())
                results[ready[0]], failure = torch.load(saved, weights_only=False)
                assert failure is None, f"rank {pipes.index(ready[0])} failed:\n{failure}"
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in pipes]
