# Owner(s): ["module: cuda graphs"]
"""`check_results` and `assert_graph_safe` on steps that compute, so on a GPU."""

import copy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

from graph_liveness_utils import (
    capture,
    LivenessTestCase,
    needs,
    needs_cuda,
    needs_values,
    rand,
)

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


def convolutions():
    """The bias before the norm has a gradient that is only rounding error."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Dropout(), nn.Linear(288, 4)).cuda()


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 3).cuda()


def llama(layers=2, width=64):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 256}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=4)
    with torch.device("cuda"):
        return LlamaForCausalLM(config)


def training(model, loss_of, low=True, zeroes_last=False, **options):
    """Returns the optimizer, and a step that passes its arguments to `loss_of`."""
    trained = [it for it in model.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(trained, capturable=True, **options)

    def step(*args):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=low, cache_enabled=False):
            loss = loss_of(*args)
        loss.backward()
        optimizer.step()
        if zeroes_last:
            optimizer.zero_grad()
        return loss.detach()

    return optimizer, step


@needs_cuda
@needs_values
class GpuTestCase(LivenessTestCase):
    def assertQuiet(self, graph, reference, results, batch=None, steps=4, **options):
        for _ in range(steps):
            if batch is not None:
                batch.normal_()
            graph.check_results(reference, results, **options)
        self.assertEqual([gap.what for gap in graph.coverage_gaps()], [])

    def assertDiffers(self, text, graph, *args):
        with self.assertRaisesRegex(torch.cuda.CUDAGraphInputError, text):
            graph.check_results(*args)


@instantiate_parametrized_tests
class TestRealSteps(GpuTestCase):
    @needs("torchvision")
    def test_resnet50(self):
        import torchvision

        model, images = torchvision.models.resnet50().cuda(), rand(4, 3, 64, 64)
        loss_of = lambda: model(images).float().square().mean()
        optimizer, step = training(model, loss_of, fused=True)
        graph, loss = capture(step, warmups=2)
        self.assertQuiet(graph, step, loss, images, steps=3)
        optimizer.param_groups[0]["lr"] /= 2
        self.assertDiffers(r"`\w[\w.]*\.(weight|bias)`", graph, step, loss)

    def test_200_steps_leave_the_bits_of_200_replays(self):
        def train(is_checked):
            torch.manual_seed(0)
            model, x = convolutions(), rand(4, 3, 8, 8)
            loss_of = lambda: model(x).float().square().mean()
            optimizer, step = training(model, loss_of, fused=True)
            graph, loss = capture(step, warmups=2)
            for _ in range(200):
                x.normal_()
                graph.check_results(step, loss) if is_checked else graph.replay()
            gradients = [it.grad for it in model.parameters()]
            state = model.state_dict(), optimizer.state_dict()["state"]
            return state, gradients, loss, torch.cuda.get_rng_state()

        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            self.assertEqual(train(True), train(False), atol=0, rtol=0)

    @needs("transformers")
    def test_llama_decodes_a_padded_batch_with_a_static_cache(self):
        from transformers import StaticCache

        model = llama(layers=16, width=1024).bfloat16().eval()
        ids, cache = torch.randint(256, (64, 1)).cuda(), StaticCache(model.config, 32)
        positions, mask = torch.zeros(1, 1).long().cuda(), rand(1, 1, 1, 32).bfloat16()
        options = {"position_ids": positions, "attention_mask": mask}
        with torch.no_grad():
            step = lambda: model(ids, past_key_values=cache, **options).logits
            graph, logits = capture(step)
            for _ in range(3):
                ids.random_(256), positions.add_(1)
                self.assertQuiet(graph, step, logits, steps=1)
            options = {"position_ids": positions, "attention_mask": mask[..., :1]}
            forward = lambda n: model(
                ids[:n], use_cache=False, **options
            ).logits.float()
            graph, logits = capture(lambda: forward(64))
            for n in (1, 3, 17):
                self.assertQuiet(graph, lambda n=n: forward(n), logits[:n], steps=1)

    @needs("peft")
    def test_lora(self):
        from peft import get_peft_model, LoraConfig

        lora = LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
        model, x = get_peft_model(llama(), lora).train(), rand(1, 8, 64)
        inputs = {"attention_mask": rand(1, 1, 8, 8), "use_cache": False}
        inputs["position_ids"] = torch.arange(8)[None].cuda()
        loss_of = lambda: (
            model(inputs_embeds=x, **inputs).logits.float().square().mean()
        )
        _, step = training(model, loss_of, fused=True)
        graph, loss = capture(step, warmups=2)
        self.assertQuiet(graph, step, loss, x)
        model.eval()
        self.assertDiffers("different-result", graph, step, loss)

    @parametrize("low", [False, True])
    @parametrize("zeroes_last", [False, True])
    def test_training_on_a_padded_batch(self, low, zeroes_last):
        model, x, y = encoder(), rand(64, 16, 256), rand(3, 16, 256)
        loss_of = lambda n: F.mse_loss(model(x[:n])[:3].float(), y)
        optimizer, step = training(model, loss_of, low, zeroes_last)
        graph, loss = capture(lambda: step(64), warmups=1)
        self.assertQuiet(graph, lambda: step(3), loss, x)
        self.assertQuiet(graph, lambda: step(3), loss)
        optimizer.param_groups[0]["lr"] *= 2
        self.assertDiffers("weight`", graph, lambda: step(3), loss)

    @needs("triton")
    @parametrize("reference_is_compiled", [False, True])
    def test_torch_compile(self, reference_is_compiled):
        torch.compiler.reset()
        last = nn.Dropout() if reference_is_compiled else nn.LayerNorm(256)
        layers = nn.Linear(64, 256), nn.BatchNorm1d(256), nn.GELU(), last
        model, x = nn.Sequential(*layers, nn.Linear(256, 4)).cuda(), rand(32, 64)
        compiled = torch.compile(model)
        _, step = training(model, lambda f: f(x).float().square().mean(), fused=True)
        graph, loss = capture(lambda: step(compiled), warmups=2)
        forward = compiled if reference_is_compiled else model
        self.assertQuiet(graph, lambda: step(forward), loss, x)

    def test_fifty_buckets_in_one_pool(self):
        model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).cuda()
        x, pool = rand(50, 32), torch.cuda.graph_pool_handle()
        with torch.no_grad():
            buckets = {
                n: capture(lambda n=n: model(x[:n]), pool=pool)
                for n in range(50, 0, -1)
            }
            for n in range(2, 51, 4):
                graph, out = buckets[n]
                self.assertQuiet(graph, lambda n=n: model(x[: n - 1]), out[:-1], x, 1)

    def test_make_graphed_callables(self):
        model, x = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1)).cuda(), rand(4, 16)
        eager = copy.copy(model)
        torch.cuda.make_graphed_callables(model, (x,), check_input_liveness=True)
        self.assertQuiet(
            graph_liveness.graphs_using(x)[0], lambda: eager(x), model(x), x
        )

    def test_nccl_with_one_rank(self):
        x, gathered = rand(64), rand(64)

        def step():
            dist.all_reduce(x, dist.ReduceOp.AVG)
            dist.all_gather_into_tensor(gathered, x, async_op=True).wait()

        with tempfile.TemporaryDirectory() as folder:
            store, device = f"file://{folder}/store", torch.device("cuda", 0)
            dist.init_process_group(
                "nccl", store, rank=0, world_size=1, device_id=device
            )
            try:
                graph, _ = capture(step, capture_error_mode="thread_local")
                self.assertQuiet(graph, lambda: (step(), gathered), gathered, x)
                graph.reset()
            finally:
                dist.destroy_process_group()

    def test_cudnn_attention_and_random_numbers(self):
        from torch.nn.attention import sdpa_kernel, SDPBackend

        model, lstm = convolutions(), nn.LSTM(8, 8, 2, dropout=0.5).cuda()
        image, q = rand(2, 3, 8, 8), rand(1, 2, 64, 64, dtype=torch.half)

        @torch.no_grad()
        def step():
            results = [model(image), lstm(image[0])[0], torch.rand_like(image)]
            for name in ("FLASH", "EFFICIENT", "CUDNN"):
                with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")):
                    results += [F.scaled_dot_product_attention(q, q, q, dropout_p=0.25)]
            return results

        graph, results = capture(step)
        self.assertQuiet(graph, step, results, image)

    @parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    def test_atomic_sums(self, dtype):
        x, totals = rand(1 << 16, dtype=dtype), rand(32, dtype=dtype)
        rows = torch.randint(32, x.shape, device="cuda")

        def step():
            totals.index_add_(0, rows, x)
            return torch.zeros_like(totals).index_add_(0, rows, x)

        graph, out = capture(step)
        self.assertQuiet(graph, step, out, x, steps=20)


@instantiate_parametrized_tests
class TestFaults(GpuTestCase):
    @parametrize("rate", [1e-3, 1e-5])
    @parametrize("factor", [0.5, 2])
    @parametrize("low", [False, True])
    def test_a_rate_that_is_wrong_by_two(self, rate, factor, low):
        model, x = convolutions(), rand(4, 3, 8, 8)
        loss_of = lambda: model(x).float().square().mean()
        optimizer, step = training(model, loss_of, low, lr=rate)
        graph, loss = capture(step, warmups=2)
        self.assertQuiet(graph, step, loss, x, steps=2)
        optimizer.param_groups[0]["lr"] *= factor
        self.assertDiffers(r"`5\.weight`", graph, step, loss)

    @parametrize("fixed", [False, True])
    def test_gradients_that_replays_do_not_add_up(self, fixed):
        model, x = nn.Linear(64, 8).cuda(), rand(4, 64)
        step = lambda: model(x).square().mean().backward()
        capture(step)
        model.zero_grad(set_to_none=not fixed)
        graph, _ = capture(step, warmups=0)
        model.zero_grad(set_to_none=False)
        self.assertQuiet(graph, step, (), x, steps=4 if fixed else 1)
        if not fixed:
            self.assertDiffers(r"`weight\.grad`", graph, step, ())

    def test_a_target_network_that_is_synced_every_hundredth_step(self):
        online, x = nn.Linear(16, 4).cuda(), rand(8, 16)
        target = copy.deepcopy(online).requires_grad_(False)
        loss_of = lambda: F.mse_loss(online(x), 1 + 0.9 * target(x))
        _, train = training(online, loss_of, lr=1e-5)
        agent = types.SimpleNamespace(steps=0)

        def step():
            agent.steps, agent.loss = agent.steps + 1, train()
            if agent.steps % 100 == 0:
                target.load_state_dict(online.state_dict())
            return agent.loss

        graph, loss = capture(step, warmups=2)
        self.assertQuiet(graph, step, loss, x, steps=96)
        self.assertDiffers("reference changed .* the replay did not", graph, step, loss)

    @parametrize("fixed", [False, True])
    def test_a_hidden_state_that_the_step_assigns(self, fixed):
        cell, x = nn.GRUCell(8, 8).cuda().requires_grad_(False), rand(2, 8)
        cell.h = kept = rand(2, 8)

        def step():
            cell.h = cell.h.copy_(cell(x, cell.h)) if fixed else cell(x, cell.h)
            return cell.h

        cell(x)
        graph, _ = capture(step, warmups=0)
        graph.replay()
        if fixed:
            self.assertQuiet(graph, step, lambda: cell.h, x)
        else:
            self.assertDiffers("different-result", graph, step, lambda: cell.h)

    def test_state_that_does_not_fit_twice(self):
        cache, x = torch.zeros(1 << 15, 1 << 12, device="cuda"), rand(3, 1 << 12)
        rows = torch.tensor([5, 20000, 31000], device="cuda")
        store = lambda n: cache.index_copy_(0, rows[:n], x[:n])[rows[:n]]
        graph, out = capture(lambda: store(3))
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + cache.nbytes * 0.9
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        self.addCleanup(torch.cuda.set_per_process_memory_fraction, 1.0)
        self.assertQuiet(graph, lambda: store(3), out, x, steps=1)
        x.normal_()
        self.assertDiffers("row 31000 of `cache`", graph, lambda: store(2), out[:2])

    @needs("triton")
    def test_scenarios(self):
        done = subprocess.run(
            [sys.executable, "run.py", "--results", "results.py"],
            cwd=Path(__file__).parent / "scenarios",
            capture_output=True,
            text=True,
        )
        expected = "caught 7 of 7, quiet on 11 of 11"
        self.assertEqual(done.stdout.strip(), expected, done.stdout + done.stderr)


class TestKernels(GpuTestCase):
    def test_safe_ops(self):
        x, weight = rand(64, 128), rand(32, 128).requires_grad_()
        rows, before = torch.randint(32, (64,), device="cuda"), x.clone()
        for function, *args in (
            (F.linear, x, weight),
            (F.embedding, rows, weight),
            (F.dropout, x.t().bfloat16()),
            (torch.Tensor.mul_, x[::2], 2),
            (torch.index_add, weight, 0, rows, x),
            (lambda w: torch.autograd.grad(F.linear(x, w).sum(), w), weight),
            (lambda w: F.linear(x, w).sum().backward(), weight),
        ):
            graph_liveness.assert_graph_safe(function, *args)
        self.assertEqual((x, weight.grad), (before, None), atol=0, rtol=0)

    def test_faults(self):
        sys.path.append(str(Path(__file__).parent / "scenarios"))
        self.addCleanup(sys.path.pop)
        from pairs import N, raw_scale_kernel

        launch, x = raw_scale_kernel(), rand(N)

        def scale(x, stream=None, factor=lambda: 2.0):
            out = torch.empty_like(x)
            with torch.cuda.stream(stream):
                launch(x, out, factor())
            return out

        on_host, default = torch.tensor(2.0), torch.cuda.default_stream()
        for text, function, *args in (
            ("different-result|empty-graph", scale, x, default),
            ("different-result", lambda x: scale(x, default) + 1, x),
            ("cannot be captured", lambda x: scale(x, None, x.max().item), x),
            ("cannot be captured", lambda x: (x + 1, torch.cuda.synchronize()), x),
            ("different-result", lambda x, k: scale(x, None, k.item), x, on_host),
        ):
            with self.assertRaisesRegex(torch.cuda.CUDAGraphInputError, text):
                graph_liveness.assert_graph_safe(function, *args)
            graph_liveness.assert_graph_safe(lambda x: F.dropout(scale(x)), x)


if __name__ == "__main__":
    run_tests()
