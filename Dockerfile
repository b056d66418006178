# Untested: these images have never been built or run. See docs/deployment.md.
#
#   docker build --target coordinator --tag towline-coordinator .    # no torch; also for the client's commands
#   docker build --tag towline-worker .

FROM python:3.12-slim AS base
# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 1000 towline && install --directory --owner towline /state /models
ENV TOWLINE_STATE=/state HF_HOME=/models
ENTRYPOINT ["towline"]

FROM base AS coordinator
RUN --mount=type=bind,target=/source,rw --mount=type=cache,target=/root/.cache/pip \
    pip install "/source[postgres]"
USER towline
EXPOSE 5000
# It keeps its keys and certificate in /state. Set TOWLINE_PUBLIC_URL to the name by which others reach it.
CMD ["coordinator", "--host", "0.0.0.0"]

FROM base AS worker
# Triton needs a C compiler. torch's wheels bring CUDA and NCCL, so the host needs only its driver.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
# A layer of its own, so that a change to Towline does not install torch again.
RUN --mount=type=bind,source=constraints.txt,target=/constraints.txt --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /constraints.txt torch
RUN --mount=type=bind,target=/source,rw --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/constraints.txt "/source[worker,s3]"
USER towline
CMD ["worker"]
