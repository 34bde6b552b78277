"""PyTorch on the CPU. The figures are real peaks, or follow from the shapes."""

import copy

import pytest
from forecasts import MB, assert_kept, assert_peak, forecast, notebook, unknown_steps

from memguard.records import Budget
from memguard.values.holdings import shares_of

torch = pytest.importorskip("torch")

SETUP = """
import copy, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, random_split

df = pd.DataFrame(np.random.default_rng(0).random((500_000, 20)))
X, y = torch.rand(40_100, 20), torch.randint(0, 2, (40_100,))
net = nn.Sequential(nn.Linear(20, 2048), nn.ReLU(), nn.Linear(2048, 1))
opt = torch.optim.Adam(net.parameters())
loader = DataLoader(TensorDataset(X, y), batch_size=500, shuffle=True)
# Starts PyTorch's threads, which a fork doesn't have.
net(X[:2000]).sum().backward()

class Rows(Dataset):
    def __init__(self, frame):
        self.values = frame.to_numpy()
    def __len__(self):
        return len(self.values)
    def __getitem__(self, i):
        return torch.tensor(self.values[i], dtype=torch.float32)
"""


@pytest.fixture(scope="module")
def namespace():
    return notebook(SETUP)


@pytest.mark.parametrize(
    ("code", "peak", "kept"),
    [
        ("a = torch.ones(20_000, 20_000)", 1600, 1600),
        ("a = torch.empty(20_000, 20_000)", 0, 0),
        ("a = torch.tensor(df.values)", 80, 80),
        ("a = torch.from_numpy(df.values * 2).numpy()", 80, 80),
        ("a = torch.ones(len(df), 100).numpy() * 2", 400, 200),
        ("a = torch.stack([torch.cat([X] * 10)] * 10)", 353, 321),
        ("a = torch.cdist(X, X)\nb = X @ X.T\ndel a", 12_864, 6432),
        ("a = torch.ones(len(y), 5000)[y == 1]", 1203, 401),
        ("a = net(X)", 657, 329),
        ("with torch.inference_mode():\n    a = net(X)", 657, 0),
        ("a = nn.Linear(20_000, 20_000)\nb = copy.deepcopy(a)", 3200, 3200),
        ("a = nn.Embedding(10**6, 100, sparse=True)\na(y[:9]).sum().backward()", 400, 400),
    ],
)
def test_tensors_and_modules_are_sized(namespace, code, peak, kept):
    result = forecast(code, namespace)
    assert_peak(result, peak, within=0.05)
    assert_kept(result, kept, within=0.05)


def test_a_tensor_of_an_earlier_cell_is_seen_to_be_freed():
    namespace = notebook("import torch\nold = torch.ones(25_000_000)")
    assert_peak(forecast("del old\nnew = torch.ones(75_000_000)", namespace), 200)


def test_training_keeps_gradients_and_the_optimizers_state(namespace):
    code = """
    model = nn.Sequential(nn.Linear(20, 10_000), nn.Linear(10_000, 10_000), nn.Linear(10_000, 2))
    adam = torch.optim.Adam(model.parameters())
    for epoch in range(100):
        for xb, yb in loader:
            adam.zero_grad()
            nn.functional.cross_entropy(model(xb), yb).backward()
            adam.step()
        torch.save(model.state_dict(), "best.pt")
    model.load_state_dict(torch.load("best.pt"))
    """
    result = forecast(code, namespace)
    assert_peak(result, 2440)
    assert_kept(result, 1600)


@pytest.mark.parametrize(("term", "peak"), [("loss", 370), ("loss.item()", 10)])
def test_summed_losses_keep_their_graphs_for_one_epoch(namespace, term, peak):
    code = f"""
    for epoch in range(5):
        total = 0
        for xb, yb in loader:
            loss = net(xb).mean()
            total += {term}
        del loss
    """
    assert_peak(forecast(code, namespace), peak)


@pytest.mark.parametrize(
    "joining",
    [
        "df['p'] = torch.cat(parts)[:, 0].numpy()",
        "df['p'] = np.concatenate([part.numpy() for part in parts])[:, 0]",
    ],
)
def test_predictions_from_a_users_dataset_line_up_with_its_frame(namespace, joining):
    code = f"""
    wide, parts = nn.Linear(20, 200), []
    with torch.no_grad():
        for xb in DataLoader(Rows(df), batch_size=768):
            parts.append(wide(xb))
    {joining}
    """
    assert_peak(forecast(code, namespace), 830)


def test_a_split_of_a_users_dataset_has_its_real_length(namespace):
    code = """
    rows = Rows(df)
    train, _ = random_split(rows, [len(rows) - 100_000, 100_000])
    a = torch.ones(len(DataLoader(train, batch_size=100)), 100_000)
    """
    assert_peak(forecast(code, namespace), 1620)


def test_each_worker_holds_batches(namespace):
    code = """
    images = TensorDataset(torch.ones(3, 512, 512).expand(10_000, -1, -1, -1))
    for (xb,) in DataLoader(images, batch_size=32, num_workers={}):
        pass
    """
    alone, with_workers = (forecast(code.format(n), namespace) for n in (0, 4))
    assert_peak(alone, 201)
    assert with_workers.low < (201 + 4 * 2 * 101) * MB < with_workers.high


def test_a_large_checkpoint_is_sized_from_its_shapes(namespace, tmp_path):
    torch.save({"weights": torch.ones(15_000_000)}, tmp_path / "a.pt")
    assert_peak(
        forecast(f"a = torch.load({str(tmp_path / 'a.pt')!r})['weights'] * 2", namespace), 120
    )


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("X.cuda()", "GPU"),
        ("net.to('cuda:0')", "GPU"),
        ("torch.ones(3, device=torch.device('cuda'))", "GPU"),
        ("(X @ X.T > 7).nonzero()", "depends on the values"),
    ],
)
def test_what_it_cannot_tell_is_unknown(namespace, code, reason):
    (step,) = unknown_steps(forecast(code, namespace))
    assert reason in step.basis


def test_a_forecast_changes_no_weight_gradient_or_random_state(namespace):
    def state():
        weights = list(namespace["net"].parameters())
        return [torch.get_rng_state(), *weights, *(each.grad for each in weights), shared]

    shared = torch.zeros(100).share_memory_()
    before = copy.deepcopy(state())
    code = "torch.manual_seed(1)\nshared += 1\nnet(torch.rand(2, 20)).sum().backward()\nopt.step()"
    assert forecast(code, {**namespace, "shared": shared}).verdict == "fits"
    assert all(map(torch.equal, before, state()))
    assert not namespace["opt"].state


def test_a_graph_is_charged_to_the_variable_that_keeps_it(namespace):
    net, x = namespace["net"], namespace["X"][:2000]
    values = {"net": net, "x": x, "outs": [net(x).mean() for _ in range(4)]}
    assert shares_of(values).holdings["outs"].own == pytest.approx(4 * 16.4 * MB, rel=0.05)
    sum(values["outs"]).backward()
    assert shares_of(values).holdings["outs"].own < MB


@pytest.mark.parametrize(
    ("write", "verdict"),
    [("for step in range(100):\n    cache[step] = step", "tight"), ("cache.normal_()", "exceeds")],
)
def test_a_reserved_tensor_is_refused_only_if_all_of_it_is_written(write, verdict):
    code, room = f"cache = torch.empty(4096, 256, 256)\n{write}", Budget(200 * MB, 0, 200 * MB, "")
    assert forecast(code, notebook(torch=torch), budget=room).verdict == verdict
