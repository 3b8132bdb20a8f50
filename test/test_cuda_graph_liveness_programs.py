# Owner(s): ["module: cuda graphs"]
"""Real programs with the switch on: no alarm, the same bits, and a planted free is traced to its line."""

import copy
import tempfile
import warnings

from graph_liveness_utils import (
    capture,
    free,
    LivenessTestCase,
    mode,
    needs,
    needs_cuda,
    needs_library,
    rand,
    SIMULATED,
    StrictTestCase,
    this_line,
)

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import run_tests


def plain_capture(work, **options):
    """A checked graph must also equal a new capture of its step."""
    graph, result = capture(work, check_input_liveness=False, **options)
    if graph._tracker is not None:
        graph.check_against(work)
    return graph, result


@needs_cuda
class TestPrograms(LivenessTestCase):
    def check(self, program):
        """`program` returns its result, and a call that passes one of its graphs' inputs to `plant` and replays."""

        def plant(victim):
            self.line, _ = this_line(), free(victim)

        results = {}
        for name in ("off", "raise", "strict", "step", "nan"):
            torch.compiler.reset()
            torch.manual_seed(0)
            with (
                mode(name),
                torch.backends.cudnn.flags(enabled=not SIMULATED, deterministic=True),
            ):
                with warnings.catch_warnings(record=True) as caught_warnings:
                    results[name], replay_with_fault = program()
                self.assertEqual(
                    [
                        str(each)
                        for each in caught_warnings
                        if "liveness check" in str(each)
                    ],
                    [],
                )
                torch.cuda.synchronize()
                self.assertComputed(results[name], results["off"], atol=0, rtol=0)
                if name != "off":
                    with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
                        replay_with_fault(plant)
                    self.assertFreedAt(
                        caught.exception.findings[0], __file__, self.line
                    )
                    self.assertIn("free(victim)", str(caught.exception))
            del replay_with_fault

    def hidden_buffer(self, name):
        """Inductor checks the addresses of the tensors that it passes, so a planted free needs one that it cannot."""
        state = {}

        @torch.library.custom_op(f"liveness_test::{name}", mutates_args=())
        def shift(x: torch.Tensor) -> torch.Tensor:
            return x + state["amount"]

        shift.register_fake(torch.empty_like)
        shift.register_autograd(lambda ctx, grad: grad)
        return shift, state

    @needs("transformers")
    def test_llama_generates_with_a_static_cache(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        shift, state = self.hidden_buffer("llama_shift")

        def program():
            config = LlamaConfig(
                vocab_size=256,
                hidden_size=64,
                intermediate_size=128,
                num_hidden_layers=2,
                num_attention_heads=4,
            )
            model, prompt = (
                LlamaForCausalLM(config).cuda().eval(),
                torch.randint(3, 256, (1, 6), device="cuda"),
            )
            state["amount"] = rand(64)
            model.model.norm.register_forward_hook(
                lambda module, inputs, output: shift(output)
            )

            def generate(**options):
                if SIMULATED:
                    # A kernel's result says when to stop, so count the steps instead.
                    steps = iter([True] * 8 + [False])
                    model._has_unfinished_sequences = lambda *_, **__: next(steps)
                # With a static cache, generate() compiles each decoding step with mode="reduce-overhead".
                output = model.generate(
                    prompt,
                    min_new_tokens=8,
                    max_new_tokens=8,
                    do_sample=False,
                    cache_implementation="static",
                    output_logits=True,
                    return_dict_in_generate=True,
                    **options,
                )
                return torch.cat(output.logits)

            def replay_with_fault(plant):
                def between_steps(tokens, scores):
                    if tokens.shape[1] == 11:
                        plant(state["amount"])
                    return scores

                generate(logits_processor=[between_steps])

            return [generate() for _ in range(3)], replay_with_fault

        self.check(program)

    @needs("torchvision")
    def test_resnet50_training_step(self):
        import torchvision

        initial = torchvision.models.resnet50().cuda()

        def program():
            model, images = copy.deepcopy(initial), rand(4, 3, 64, 64)
            optimizer = torch.optim.AdamW(
                model.parameters(), capturable=True, fused=True
            )

            def step():
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                    loss = model(images).float().square().mean()
                loss.backward()
                optimizer.step()

            graph, _ = plain_capture(step, warmups=2)
            for _ in range(3):
                graph.replay()
            victim = optimizer.state[model.fc.weight]["exp_avg"]
            return list(model.parameters()), lambda plant: (
                plant(victim),
                graph.replay(),
                step,
            )

        self.check(program)

    def test_make_graphed_callables(self):
        def program():
            parts = [
                nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1)).cuda()
                for _ in range(2)
            ]
            samples = (rand(4, 16),), (rand(4, 16).requires_grad_(),)
            first, second = torch.cuda.make_graphed_callables(tuple(parts), samples)
            optimizer = torch.optim.SGD(
                [p for part in parts for p in part.parameters()], lr=0.1
            )
            for _ in range(4):
                optimizer.zero_grad()
                second(first(rand(4, 16))).square().sum().backward()
                optimizer.step()
            return first(rand(4, 16)).clone(), lambda plant: (
                plant(parts[1][0].bias),
                second(first(rand(4, 16))),
            )

        self.check(program)

    @needs("triton")
    def test_reduce_overhead_training_with_rerecording_and_graph_breaks(self):
        shift, state = self.hidden_buffer("training_shift")

        def program():
            model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).cuda()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            state["amount"] = rand(16)

            @torch.compile(mode="reduce-overhead", dynamic=False)
            def loss_of(x, branch):
                hidden = shift(model[0](x).relu())
                torch._dynamo.graph_break()
                return (
                    model[1](hidden).sin() if branch else model[1](hidden).cos()
                ).sum()

            def step(rows, branch):
                torch.compiler.cudagraph_mark_step_begin()
                optimizer.zero_grad()
                loss_of(rand(rows, 16), branch).backward()
                optimizer.step()

            for turn in range(24):
                if turn == 12:
                    model[1].weight.data = model[1].weight.data.clone()
                step(rows=4 + turn % 2, branch=turn % 3 == 0)
            return [p.clone() for p in model.parameters()], lambda plant: (
                plant(state["amount"]),
                step(4, True),
            )

        self.check(program)

    @needs("triton")
    def test_reduce_overhead_accepts_a_new_tensor_at_a_checked_address(self):
        # On a stream of its own, it has no neighbour whose free could move it.
        stream = torch.cuda.Stream(priority=-1)

        def static_input(value):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                tensor = torch.full((1 << 23,), value, device="cuda")
            stream.synchronize()
            torch._dynamo.mark_static_address(tensor, guard=False)
            return tensor

        torch.compiler.reset()
        torch.cuda.empty_cache()
        step, x = (
            torch.compile(lambda x: x[:8] + 1, mode="reduce-overhead"),
            static_input(1.0),
        )
        with mode("raise"):
            for _ in range(3):
                step(x)
            address, x = x.data_ptr(), None
            x = static_input(2.0)
            self.assertEqual(x.data_ptr(), address)
            self.assertComputed(step(x).tolist(), [3] * 8)

    @needs("triton")
    def test_reduce_overhead_saves_an_eager_result_for_backward(self):
        @torch.library.custom_op(
            "liveness_test::eager_only",
            mutates_args=(),
            tags=[torch.Tag.cudagraph_unsafe],
        )
        def eager_only(x: torch.Tensor) -> torch.Tensor:
            return x + 1

        eager_only.register_fake(torch.empty_like)
        torch.compiler.reset()
        weight, x = nn.Parameter(rand(8)), rand(8)
        loss_of = torch.compile(
            lambda x: (eager_only(x.sin()) * weight).sum(), mode="reduce-overhead"
        )
        with mode("raise"):
            for _ in range(5):
                torch.compiler.cudagraph_mark_step_begin()
                weight.grad = None
                loss_of(x).backward()
                self.assertComputed(weight.grad, x.sin() + 1)

    def test_fifty_buckets_in_one_pool(self):
        def program():
            model, x = (
                nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).cuda(),
                rand(50, 32),
            )
            pool, results = torch.cuda.graph_pool_handle(), []
            with torch.no_grad():
                buckets = [
                    plain_capture(lambda n=n: model(x[:n]), pool=pool)
                    for n in range(50, 0, -1)
                ]
            for index in torch.randint(50, (200,)).tolist():
                buckets[index][0].replay()
                results.append(buckets[index][1].clone())
            return results, lambda plant: (
                plant(model[2].weight),
                buckets[7][0].replay(),
                x,
            )

        self.check(program)

    @needs_library("NCCL")
    def test_nccl_with_one_rank(self):
        with tempfile.TemporaryDirectory() as folder:
            device = torch.device("cuda", 0)
            dist.init_process_group(
                "nccl", f"file://{folder}/store", rank=0, world_size=1, device_id=device
            )

            def program():
                x, gathered = rand(64), rand(64)

                def work():
                    dist.all_reduce(x, dist.ReduceOp.AVG)
                    dist.all_gather_into_tensor(gathered, x, async_op=True).wait()

                graph, _ = plain_capture(work, capture_error_mode="thread_local")
                graph.replay()
                return gathered.clone(), lambda plant: (plant(x), graph.replay(), work)

            try:
                self.check(program)
            finally:
                dist.destroy_process_group()

    def test_cudnn_attention_and_random_numbers(self):
        from torch.nn.attention import sdpa_kernel, SDPBackend

        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        if not SIMULATED:
            backends.append(SDPBackend.CUDNN_ATTENTION)

        def program():
            convolution = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)).cuda()
            lstm, image, q = (
                nn.LSTM(8, 8).cuda(),
                rand(2, 4, 8, 8),
                rand(1, 2, 64, 64, dtype=torch.half),
            )

            def work():
                results = [
                    convolution(image),
                    lstm(image[0])[0],
                    torch.rand_like(image),
                    F.dropout(image),
                ]
                for backend in backends:
                    with sdpa_kernel(backend):
                        results.append(
                            F.scaled_dot_product_attention(q, q, q, dropout_p=0.25)
                        )
                return results

            graph, results = plain_capture(torch.no_grad()(work))
            graph.replay()
            return results, lambda plant: (plant(q), graph.replay(), work)

        self.check(program)


@needs_cuda
class TestPlantedChanges(StrictTestCase):
    """Each is quiet until the change. Then a replay finds it, and so does check_against()."""

    gaps = ()

    def assertQuiet(self, graph, step):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            graph.check_against(step)
        self.assertReplays(graph)
        self.assertEqual([it.cause for it in graph.coverage_gaps()], [*self.gaps])

    def assertFound(self, graph, step, kind):
        for ask, expected in (
            (graph.replay, kind),
            (lambda: graph.check_against(step), "different-graph"),
        ):
            with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
                ask()
            self.assertEqual({it.kind for it in caught.exception.findings}, {expected})

    def captured_training(self, model, loss_of):
        trained = [it for it in model.parameters() if it.requires_grad]
        optimizer = torch.optim.AdamW(trained, capturable=True, fused=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = loss_of()
            loss.backward()
            optimizer.step()

        graph, _ = capture(step, warmups=2)
        self.assertQuiet(graph, step)
        return graph, step, optimizer

    @needs("torchvision")
    def test_rate_and_mode_of_resnet50(self):
        import torchvision

        model, images = torchvision.models.resnet50().cuda(), rand(4, 3, 64, 64)
        graph, step, optimizer = self.captured_training(
            model, lambda: model(images).float().square().mean()
        )
        model.eval()
        self.assertFound(graph, step, "changed-training-flag")
        model.train()
        self.assertQuiet(graph, step)
        torch.optim.lr_scheduler.ConstantLR(optimizer, 0.1)
        self.assertFound(graph, step, "changed-hyperparameter")

    def lora_llama(self):
        from peft import get_peft_model, LoraConfig
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
        config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
        lora = LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
        model = get_peft_model(LlamaForCausalLM(config), lora)
        model.add_adapter("other", lora)
        inputs = {
            "input_ids": torch.randint(256, (1, 8)).cuda(),
            "position_ids": torch.arange(8)[None].cuda(),
            "attention_mask": torch.zeros(1, 1, 8, 8).cuda(),
        }
        return model.cuda(), lambda: model(**inputs, use_cache=False).logits

    @needs("peft")
    def test_adapter_of_a_peft_model(self):
        model, forward = self.lora_llama()
        model.eval()
        step = torch.no_grad()(forward)
        graph, _ = capture(step)
        step()
        self.assertQuiet(graph, step)
        with model.disable_adapter():
            self.assertRaises(torch.cuda.CUDAGraphInputError, graph.check_against, step)
        self.assertQuiet(graph, step)
        model.set_adapter("other")
        self.assertFound(graph, step, "replaced-submodule")

    @needs("peft")
    def test_mode_of_a_peft_model_in_training(self):
        model, forward = self.lora_llama()
        graph, step, _ = self.captured_training(
            model.train(), lambda: forward().float().mean()
        )
        model.eval()
        self.assertFound(graph, step, "changed-training-flag")

    @needs("triton")
    def test_rate_of_a_compiled_model(self):
        torch.compiler.reset()
        model = nn.Sequential(
            nn.Linear(16, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 4)
        )
        compiled, x = torch.compile(model.cuda()), rand(4, 16)
        self.gaps = ["compiled-code"]
        graph, step, optimizer = self.captured_training(
            model, lambda: compiled(x).float().square().mean()
        )
        optimizer.param_groups[0]["lr"] /= 2
        self.assertFound(graph, step, "changed-hyperparameter")


if __name__ == "__main__":
    run_tests()
