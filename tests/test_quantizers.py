import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from recipes import InputError
from recipes.quantize import LSQ, BaseQuantizer, DiffQuantizer, UniformQuantizer
from recipes.quantize.diffq import add_noise, logits_from_bits
from recipes.quantize.lsq import fake_quantize, least_error_step
from recipes.tensor import quantize_min_max, quantize_symmetric, quantized_weights

MB = 2**20
KINDS = {
    "uniform": partial(UniformQuantizer, bits=3, qat=True),
    "lsq": partial(LSQ, bits=3),
    "diffq": partial(DiffQuantizer, group_size=7, init_bits=4),
}
each_kind = pytest.mark.parametrize("attach", KINDS.values(), ids=KINDS)
X = torch.randn(16, 64, generator=torch.Generator().manual_seed(1))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.Linear(64, 2))


def train(model, quantizer, steps=3, penalty=0.0, x=X, rate=0.1):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    quantizer.setup_optimizer(optimizer, lr=rate)
    for _ in range(steps):
        optimizer.zero_grad()
        ((model.train()(x) - 1).square().mean() + penalty * quantizer.model_size()).backward()
        optimizer.step()
    return model.eval()


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def state(model):
    return copy.deepcopy(model.state_dict())


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(64, 32, 2, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0]


class Counting(BaseQuantizer):
    calls = 0

    def encode(self, weight, name):
        self.calls += 1
        return quantize_symmetric(weight, 4)


def test_eval_mode_computes_with_weights_rounded_by_hand():
    model, by_hand = network().eval(), network().eval()
    UniformQuantizer(model, bits=3)
    with torch.no_grad():
        for weight in (by_hand[0].weight, by_hand[3].weight):  # the last layer is under min_size
            step = (weight.max() - weight.min()) / 7
            zero = (-weight.min() / step).round()
            weight.copy_((((weight / step).round() + zero).clamp(0, 7) - zero) * step)
    same(model(X), by_hand(X))
    same(model[0](X), by_hand[0](X))
    same(model.forward(X), by_hand(X))


@pytest.mark.parametrize("qat", [False, True])
def test_uniform_trains_on_floats_unless_qat_and_the_gradient_passes_straight_through(qat):
    layer = nn.Linear(64, 64)
    floats = layer(X)
    UniformQuantizer(layer, 2, qat)
    found = layer(X)
    same(found, layer.eval()(X) if qat else floats)
    found.sum().backward()
    torch.testing.assert_close(layer.weight.grad, X.sum(0).expand(64, -1))


@each_kind
@pytest.mark.parametrize("min_size", [0.01, 100])
@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_training_evaluation_and_a_failed_forward_leave_the_floats_alone(attach, min_size, failure):
    model = network()
    quantizer, weight = attach(model, min_size=min_size), model[0].weight
    before = state(train(model, quantizer))
    same(model(X), model(X))

    def fail(*_):
        raise failure

    for mode in (False, True):
        with model[0].register_forward_hook(fail), pytest.raises(failure):
            model.train(mode)(X)
        assert model[0].weight is weight
    same(state(model), before)
    assert not torch.equal(train(model, quantizer)[0].weight, before["0.weight"])


def test_weights_are_quantized_again_only_once_they_have_changed():
    model = network().eval()
    quantizer = Counting(model)
    with torch.inference_mode():
        first = model(X)
    model(X.clone().requires_grad_()).sum().backward()
    quantizer.get_quantized_state()
    assert quantizer.calls == 2
    model[0].weight.data[3, 3] = 5  # PyTorch doesn't count this as a change
    assert not torch.equal(model(X), first) and quantizer.calls == 3


@each_kind
def test_quantize_and_its_inverse(attach):
    model = network().eval()
    floats = state(model)
    quantizer = attach(model)
    expected = model(X)
    assert quantizer.quantize() is True and quantizer.quantize() is False
    with quantizer.enter_quantize():
        same(model(X), expected)
    assert len(model[0].weight.unique()) <= 16
    quantizer.unquantize()
    with pytest.raises(KeyError), quantizer.enter_quantize():
        raise KeyError
    quantizer.detach()
    same(state(model), floats)
    same(model(X), network().eval()(X))
    assert not quantized_weights(model)
    assert [set(vars(part)) for part in model.modules()] == [set(vars(part)) for part in network().modules()]


@each_kind
def test_quantize_then_detach_leaves_the_quantized_model_and_the_floats_can_still_be_had(attach):
    model = network().eval()
    quantizer = attach(model)
    expected = model(X)
    quantizer.quantize()
    quantizer.detach()
    same(model(X), expected)
    assert set(quantized_weights(model)) == {"0.weight", "3.weight"}
    quantizer.unquantize()
    same(state(model), state(network()))


def test_training_goes_on_from_the_floats_and_from_what_was_written_while_quantized():
    model, floats = network(), network()[0].weight
    UniformQuantizer(model, 2).quantize()
    model[0].weight.data[0] = 9
    model.train()(X)
    same(model[0].weight[1:], floats[1:])
    assert (model[0].weight[0] == 9).all()


def test_a_second_quantizer_replaces_the_first():
    model, fresh = network().eval(), network().eval()
    DiffQuantizer(model, init_bits=2).quantize()
    assert LSQ(model, min_size=0).true_model_size() == LSQ(fresh, min_size=0).true_model_size()
    same(model(X), fresh(X))
    with pytest.raises(InputError, match="detach"):
        LSQ(model[0])


@each_kind
def test_a_copy_or_a_pickle_has_a_quantizer_of_its_own(attach):
    model, file = network(), io.BytesIO()
    expected = train(model, attach(model))(X)
    torch.save(model, file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model[0].weight.data.zero_()
    for twin in twins:
        same(twin(X), expected)


@each_kind
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train_and_compute_with_the_quantized_weights(attach, kind):
    model, plain = Recurrent(kind), Recurrent(kind).eval()
    quantizer, before = attach(model), state(model)
    train(model, quantizer)
    assert not any(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    with quantizer.plain_model():
        plain.load_state_dict(model.state_dict())
    same(model(X), plain(X))
    quantizer.detach()
    plain.load_state_dict(model.state_dict())
    same(copy.deepcopy(model)(X), plain(X))


@each_kind
def test_attention_that_reads_a_sublayer_s_weight_without_calling_it_is_quantized_too(attach):
    model = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval()
    quantizer = attach(model)
    with torch.no_grad():
        found = model(X[None])
        with quantizer.plain_model():
            same(found, model(X[None]))


def test_gradient_checkpointing_sees_the_same_noise_again():
    class Net(nn.Sequential):
        saving = False

        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False) if self.saving else self[0](x)

    model, gradients = Net(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))), []
    DiffQuantizer(model, init_bits=3).no_optimizer()
    for model.saving in (False, True):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(model(X).square().sum(), list(model.parameters())))
    same(*gradients)


def test_min_size_and_exclude_choose_the_parameters():
    def chosen(**options):
        model = network()
        UniformQuantizer(model, **options)
        return set(quantized_weights(model))

    assert chosen(min_size=64 * 128 * 4 / MB) == set()
    assert chosen(exclude=None) == {"0.weight", "3.weight"}
    assert chosen(exclude=["3.*"]) == chosen(exclude="3.weight") == {"0.weight"}
    assert chosen(min_size=0, exclude=["wei*"]) == {"0.bias", "1.bias", "3.bias", "4.bias"}
    with pytest.warns(UserWarning, match="matches no parameter"):
        chosen(exclude=["head"])


@pytest.mark.parametrize(("float16", "detect_bound"), [(False, True), (True, True), (False, False)])
def test_sizes_by_hand_with_a_shared_weight(float16, detect_bound):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    model[1].weight = model[0].weight
    quantizer = UniformQuantizer(model, 3, float16=float16, detect_bound=detect_bound)
    expected = ((1 if detect_bound else 2) * (512 * 512 * 3 + 64) + 1024 * (16 if float16 else 32)) / 8 / MB
    assert quantizer.true_model_size() == expected == pytest.approx(float(quantizer.model_size()))
    assert expected < quantizer.packed_model_size() < expected + 3000 / MB


def test_zlib_shrinks_a_pruned_model_whatever_the_number_of_workers():
    layer = nn.Linear(1500, 1500)
    layer.weight.data[:, 150:] = 0
    quantizer = UniformQuantizer(layer)
    assert quantizer.compressed_model_size(1, 1) == quantizer.compressed_model_size(1, 3)
    assert quantizer.compressed_model_size() < quantizer.packed_model_size() / 5 < quantizer.compressed_model_size(0)


def test_lsq_has_the_gradients_of_the_paper():
    weight, step = torch.tensor([-9.0, 0.6, 2.4, 9.0], requires_grad=True), torch.full((4,), 2.0, requires_grad=True)
    rounded = fake_quantize(weight, step, 3)
    rounded.sum().backward()
    assert rounded.tolist() == [-8, 0, 2, 6] and weight.grad.tolist() == [0, 1, 1, 0]
    assert step.grad.tolist() == pytest.approx([-4, -0.3, -0.2, 3])


@pytest.mark.parametrize("bits", [1, 2, 8, 16])
def test_lsq_evaluates_with_what_it_trained_with(bits):
    layer = nn.Linear(64, 64)
    same(train(layer, LSQ(layer, bits))(X), layer.train()(X))


@pytest.mark.parametrize(("noise", "spread"), [("gaussian", 1 / 2), ("uniform", 12**-0.5)])
def test_noise_is_in_proportion_to_each_group_s_step(noise, spread):
    weight = torch.linspace(-1, 2, 30_000)
    error = add_noise(weight, torch.tensor([2.0, 4.0]), 20_000, noise) - weight
    assert [float(part.std()) for part in error.split(20_000)] == pytest.approx([spread, spread / 5], rel=0.03)


def test_diffq_ends_with_min_max_quantization_at_each_group_s_bits():
    model, bits = nn.ParameterList([X.clone()]), torch.arange(147) % 16 + 1  # the last group is short
    quantizer = DiffQuantizer(model, 7, min_bits=1, max_bits=16, min_size=0)
    quantizer.learned("0").data.copy_(logits_from_bits(bits, 1, 16))
    quantizer.quantize()
    for group, (found, width) in enumerate(zip(model[0].flatten().split(7), bits.tolist(), strict=True)):
        same(found, quantize_min_max(X, width).dequantize().flatten().split(7)[group])


@pytest.mark.parametrize("param", ["bits", "noise"])
@pytest.mark.parametrize("group_size", [0, 1, 7])
def test_diffq_starts_at_init_bits_and_adds_extra_bits_only_at_the_end(param, group_size):
    quantizer = DiffQuantizer(nn.Linear(64, 64, bias=False), group_size, init_bits=5, param=param, extra_bits=2)
    assert quantizer.model_size().item() == pytest.approx((4096 * 5 + 64) / 8 / MB)
    assert quantizer.true_model_size() == (4096 * 7 + 64) / 8 / MB
    quantizer.extra_bits = 0
    assert quantizer.true_model_size() == (4096 * 5 + 64) / 8 / MB
    assert len(quantizer.bits()["weight"]) == {0: 1, 1: 4096, 7: 586}[group_size]


@pytest.mark.parametrize("param", ["bits", "noise"])
def test_diffq_keeps_its_bits_where_the_loss_needs_them(param):
    torch.manual_seed(0)
    layer = nn.Linear(64, 64)
    quantizer = DiffQuantizer(layer, 32, param=param)  # a group is half a row
    train(layer, quantizer, 200, penalty=20, x=X * torch.tensor([10.0] * 32 + [0.0] * 32))
    used, unused = quantizer.bits()["weight"].view(64, 2).float().mean(0)
    assert unused == 2 and used > 5
    assert quantizer.true_model_size() == pytest.approx(quantizer.model_size().item(), rel=0.08)


@pytest.mark.parametrize("attach", [LSQ, DiffQuantizer])
def test_a_learned_quantizer_trains_only_once_its_parameters_are_seen_to(attach):
    model = network()
    quantizer = attach(model)
    with pytest.raises(InputError, match=r"setup_optimizer.*no_optimizer"):
        model(X)
    quantizer.no_optimizer()
    model(X).sum().backward()
    assert all(parameter.grad.any() for parameter in quantizer.parameters())


@each_kind
@pytest.mark.parametrize("made_first", [True, False])
def test_the_optimizer_gets_each_parameter_once_and_is_left_as_a_plain_model_s(attach, made_first):
    model = network()
    early, quantizer = torch.optim.AdamW(model.named_parameters()), attach(model)
    optimizer = early if made_first else torch.optim.AdamW(model.parameters())
    for _ in range(2):
        quantizer.setup_optimizer(optimizer, lr=0.5)
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(list(model.parameters()))
    assert all((group["lr"], group["weight_decay"]) == (0.5, 0) for group in optimizer.param_groups[1:])
    model(X).sum().backward()
    optimizer.step()
    quantizer.clear_optimizer(optimizer)
    torch.optim.AdamW(network().parameters()).load_state_dict(optimizer.state_dict())
    assert len(optimizer.state) == 8


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (partial(UniformQuantizer, bits=0), "1 to 16"),
        (partial(LSQ, bits=2.5), "whole number"),
        (partial(LSQ, exclude=[3]), "names or globs"),
        (lambda model: LSQ(nn.Embedding(99, 64, max_norm=1)), r"max_norm.*exclude=\['weight'\]"),
        (partial(LSQ, min_size=-1), "from 0 up"),
        (partial(DiffQuantizer, group_size=-1), "group_size"),
        (partial(DiffQuantizer, max_bits=6), "init_bits <= max_bits"),
        (partial(DiffQuantizer, noise="gauss"), "Did you mean 'gaussian'"),
        (partial(DiffQuantizer, param="step"), "bits, noise"),
        (lambda model: LSQ(nn.LazyLinear(3)), "no values yet"),
        (lambda model: LSQ(model.state_dict()), "torch.nn.Module"),
    ],
)
def test_bad_arguments_are_refused_and_attach_nothing(attach, message):
    model = network().eval()
    with pytest.raises(InputError, match=message):
        attach(model)
    same(model(X), network().eval()(X))


@each_kind
def test_a_weight_that_has_diverged_is_named_and_nothing_changes(attach):
    model = network()
    quantizer = attach(model)
    model[3].weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match=r"3\.weight can't be quantized.*NaN"):
        quantizer.quantize()
    same(model[0].weight, network()[0].weight)


@pytest.mark.parametrize("zeros", [True, False])
def test_lsq_at_8_bits_starts_near_the_floats_and_lets_weights_grow(zeros):
    torch.manual_seed(0)
    layer, x, wanted = nn.Linear(64, 64), torch.randn(256, 64), torch.randn(64, 64) * 0.15
    layer.weight.data *= not zeros
    floats, optimizer, quantizer = layer(x), torch.optim.Adam(layer.parameters(), 1e-2), LSQ(layer)
    quantizer.setup_optimizer(optimizer)
    assert (layer(x) - floats).norm() < 0.03 * floats.norm()
    for _ in range(200):
        optimizer.zero_grad()
        (loss := (layer(x) - x @ wanted).square().mean()).backward()
        optimizer.step()
    assert loss < 2e-3


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_lsq_starts_from_the_least_error_at_low_widths(bits):
    layer = nn.Linear(64, 64)
    same(LSQ(layer, bits).learned("weight").data, least_error_step(layer.weight.data, bits).log())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("change", [torch.neg, lambda w: w / 2, lambda w: w.flip(0), lambda w: w.flip(1), torch.t])
def test_a_change_through_data_that_keeps_the_sum_of_the_bits_is_noticed(change, dtype):
    layer = nn.Linear(128, 128, dtype=dtype)
    quantizer = Counting(layer)
    quantizer.true_model_size()
    layer.weight.data.copy_(change(layer.weight.data.clone()))
    quantizer.true_model_size()
    assert quantizer.calls == 2


def test_a_change_to_a_subclass_s_own_setting_is_noticed():
    class Mine(BaseQuantizer):
        def encode(self, weight, name):
            return quantize_symmetric(weight, self.bits[name])

    quantizer = Mine(nn.Linear(64, 64, bias=False))
    quantizer.bits = {}
    for quantizer.bits["weight"] in (8, 2):
        assert quantizer.true_model_size() == (4096 * quantizer.bits["weight"] + 64) / 8 / MB
    assert repr(quantizer) == "Mine(Linear, float16=False, detect_bound=True, bits={'weight': 2})"


def test_the_mode_is_that_of_the_outermost_module_that_is_called():
    model = network()
    quantizer = DiffQuantizer(model, init_bits=3)
    quantizer.no_optimizer()
    same(model[0].eval()(X), model[0](X))
    model.eval()[0].train()(X).sum().backward()
    assert quantizer.learned("0.weight").grad.any()
    model.eval().training = True
    assert not torch.equal(model(X), model(X))


def test_a_layer_s_forward_is_quantized_too():
    layer = nn.Linear(64, 64).eval()
    UniformQuantizer(layer, 2)
    same(layer.forward(X), layer(X))


@each_kind
def test_train_mode_keeps_the_quantized_values_inside_enter_quantize_and_under_no_grad(attach):
    layer = nn.Linear(64, 64)
    quantizer = attach(layer)
    expected = layer.eval()(X)
    with quantizer.enter_quantize():
        same(layer.train()(X), expected)
    quantizer.quantize()
    with torch.no_grad():
        layer(X)
    quantizer.detach()
    same(layer(X), expected)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_calls_before_one_backward_are_right_or_refused(reentrant):
    def gradients(attach, call):
        model, x = Checkpointed(network()), X.clone().requires_grad_()
        model.reentrant = reentrant
        attach(model).no_optimizer()
        (call(model, x) * call(model, x)).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    def whole(model, x):
        return checkpoint(model[0], x, use_reentrant=reentrant)

    with pytest.raises(InputError, match=r"backward\(\) after each call"):
        gradients(DiffQuantizer, lambda model, x: model(x))
    torch.testing.assert_close(gradients(DiffQuantizer, whole), gradients(DiffQuantizer, lambda m, x: m[0](x)))
    if not reentrant:
        torch.testing.assert_close(gradients(LSQ, lambda m, x: m(x)), gradients(LSQ, lambda m, x: m[0](x)))


@each_kind
@pytest.mark.parametrize("pruned", [True, False])
def test_a_layer_that_was_replaced_or_pruned_asks_to_attach_again(attach, pruned):
    model = network().eval()
    quantizer = attach(model)
    quantizer.quantize()
    if pruned:
        prune.l1_unstructured(model[3], "weight", 0.5)
    else:
        model[3] = network()[3]
    for call in (partial(model, X), quantizer.get_quantized_state, quantizer.model_size, quantizer.quantize):
        with pytest.raises(InputError, match=r"3\.weight has been replaced.*Attach again"):
            call()
    attach(model)
    assert model(X).isfinite().all()
    same(model[3].weight_orig if pruned else model[3].weight, network()[3].weight)


def test_embeddings_with_sparse_or_max_norm_work_where_they_can():
    ids, table = torch.arange(5), nn.Embedding(99, 64, sparse=True)
    UniformQuantizer(table, qat=True)
    table(ids).sum().backward()
    LSQ(table).no_optimizer()
    with pytest.raises(InputError, match=r"sparse=False.*exclude=\['weight'\]"):
        table(ids)
    assert table.eval()(ids).isfinite().all()
    LSQ(table := nn.Embedding(99, 64, max_norm=1), exclude=["weight"], float16=True)
    table.eval()(ids).sum().backward()


def test_an_optimizer_that_would_not_train_the_quantizer_is_an_error():
    model = network()
    quantizer, (late, optimizer) = LSQ(model), (torch.optim.SGD(model.parameters()) for _ in range(2))
    torch.optim.lr_scheduler.LambdaLR(late, lambda _: 1)
    for wrong, message in ((None, "Pass a torch.optim"), (late, "make the scheduler after")):
        with pytest.raises(InputError, match=message):
            quantizer.setup_optimizer(wrong)
    quantizer.setup_optimizer(optimizer)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    quantizer.clear_optimizer(optimizer)
    with pytest.raises(InputError, match="setup_optimizer"):
        model(X)
    quantizer.setup_optimizer(optimizer)
    model(X).sum().backward()
    optimizer.step()
    scheduler.step()
