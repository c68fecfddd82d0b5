"""Networks: backbones, encoders and LoRA. They are independent of any diffusion process."""
