# From the top of the checkout: docker build -f launch/Dockerfile -t IMAGE .
FROM python:3.12-slim

# tpu or cuda
ARG EXTRA=tpu
ENV PYTHONUNBUFFERED=1
WORKDIR /app
COPY . .
RUN pip install --no-cache-dir ".[${EXTRA},tfds,wandb]"

# No shell in between, so that SIGTERM reaches Python.
ENTRYPOINT ["python", "-m", "sflm_jax.main"]
