"""DINOv2's patch features as colours. Needs transformers. Writes patch_features.png."""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image
from transformers import AutoModel

import anypca

photo = load_sample_image("china.jpg")[:420, :630] / 255  # 30×45 patches of 14 pixels.
pixels = torch.tensor((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
with torch.no_grad():
    tokens = AutoModel.from_pretrained("facebook/dinov2-small")(pixels.permute(2, 0, 1)[None])
patches = tokens.last_hidden_state[0, 1:].reshape(30, 45, 384)

model, scores = anypca.fit_transform(patches, 3, feature_axis=-1)
print(model)
colours = torch.sigmoid(1.5 * scores / model.explained_variance.sqrt())

_, axes = plt.subplots(1, 2, figsize=(9, 3.1), layout="constrained")
for ax, image in zip(axes, [photo, colours], strict=True):
    ax.imshow(image)
    ax.axis("off")
plt.savefig("patch_features.png", dpi=80)
