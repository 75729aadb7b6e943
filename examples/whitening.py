"""ZCA of image patches, and a network that trains with BatchWhitening. Writes whitening.png."""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits, load_sample_image
from torch import nn

import anypca

torch.manual_seed(0)
photo = torch.tensor(load_sample_image("china.jpg")) / 255
patches = photo.unfold(0, 16, 4).unfold(1, 16, 4).reshape(-1, 3 * 16 * 16)
white = anypca.whiten(patches, "zca", eps=0.1)

shown = torch.randperm(len(patches))[:48]
_, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
for ax, title, rows in zip(
    axes, ["Patches", "After ZCA"], [patches, 0.5 + white / 1.5], strict=True
):
    tiles = nn.functional.pad(rows[shown].reshape(6, 8, 3, 16, 16), (0, 1, 0, 1), value=1)
    ax.imshow(tiles.permute(0, 3, 1, 4, 2).reshape(6 * 17, 8 * 17, 3).clip(0, 1))
    ax.set_title(title)
    ax.axis("off")
plt.savefig("whitening.png", dpi=80)

images, labels = map(torch.tensor, load_digits(return_X_y=True))
x = images.float() / 16
for norm in (nn.BatchNorm1d, anypca.torch.BatchWhitening):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 32), norm(32, eps=0.01), nn.ReLU(), nn.Linear(32, 10))
    optimiser = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.randint(1400, (200, 128)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), labels[batch]).backward()
        optimiser.step()
    accuracy = (net.eval()(x[1400:]).argmax(1) == labels[1400:]).float().mean()
    print(f"{norm.__name__}: {accuracy:.1%} of held-out digits right")
