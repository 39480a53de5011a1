# From the repository's root:
#   docker build -f deploy/Dockerfile -t cityahead:0.1.0 .
#   docker build -f deploy/Dockerfile -t cityahead-training:0.1.0 --target training .

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/cityahead/bin:$PATH PYTHONUNBUFFERED=1
# A new Docker volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 1000 --home-dir /tmp cityahead && install -d -o 1000 -g 1000 /models

FROM base AS serving-packages
WORKDIR /source
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY cityahead cityahead
COPY model_repo model_repo
COPY operators operators
COPY pipeline pipeline
RUN python -m venv /opt/cityahead && pip install --no-cache-dir --constraint constraints.txt '.[avro,postgres,protobuf]'
COPY deploy/bin /opt/cityahead/bin

FROM serving-packages AS training-packages
RUN pip install --no-cache-dir --constraint constraints.txt '.[train]'

FROM base AS training
COPY --from=training-packages /opt/cityahead /opt/cityahead
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["cityahead"]

FROM base AS serving
COPY --from=serving-packages /opt/cityahead /opt/cityahead
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["cityahead"]
