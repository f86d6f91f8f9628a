# A machine as docs/ray-up.md asks for. It will have no route out, so pip and uv get a folder of wheels for an index.
ARG BASE
FROM $BASE
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-server rsync gcc libc6-dev python3-dev python3-venv \
    && useradd --create-home --shell /bin/bash --password '*' ubuntu \
    && mkdir -p /run/sshd /etc/uv

ARG TORCH
COPY pyproject.toml /tmp
RUN python3 -m venv /tmp/pip && cd /tmp \
    && download="/tmp/pip/bin/pip download --quiet --no-cache-dir --dest /wheels" \
    && ($download --no-deps "torch==$TORCH" || $download --no-deps "torch==$TORCH" -i https://download.pytorch.org/whl/cpu) \
    && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > needs \
    && $download --find-links /wheels -r needs "torch==$TORCH" triton==3.6.0 setuptools uv \
    && printf '[global]\nno-index = true\nfind-links = /wheels\n' > /etc/pip.conf \
    && printf 'no-index = true\nfind-links = ["/wheels"]\n' > /etc/uv/uv.toml \
    && rm -r /tmp/*
