# docker build -t headlong .
# docker run -p 127.0.0.1:8000:8000 -v models:/home/headlong/.cache headlong
#
# For NVIDIA GPUs, build with `--build-arg TORCH_BUILD=cu130` and run with `--gpus all`.

# One of the builds at download.pytorch.org/whl.
ARG TORCH_BUILD=cpu

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/headlong/bin:$PATH

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/headlong
ARG TORCH_BUILD
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/$TORCH_BUILD torch==2.13.0
COPY . /source
RUN pip install --no-cache-dir '/source[audio,images]'

FROM base
ARG TORCH_BUILD
# Triton compiles its kernels' launchers at run time.
RUN if [ "$TORCH_BUILD" != cpu ]; then \
      apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*; \
    fi
COPY --from=build /opt/headlong /opt/headlong
RUN useradd --create-home --uid 1000 headlong
USER 1000
WORKDIR /home/headlong
# A volume that is mounted here takes this folder's owner.
RUN mkdir .cache
# For `headlong tgi`: a published port does not reach a container's loopback.
ENV HOSTNAME=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["headlong"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
