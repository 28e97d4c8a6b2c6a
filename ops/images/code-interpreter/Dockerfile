# The image that E2B's code interpreter SDK starts: berm's server over Jupyter's Python kernel.
FROM default
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        python3-ipykernel python3-jupyter-client python3-matplotlib python3-numpy python3-pandas \
    && apt-get clean
RUN useradd --create-home --shell /bin/bash user
COPY *.py /opt/code-interpreter/
USER user
WORKDIR /home/user
# Otherwise the first plot in each sandbox would build Matplotlib's list of fonts.
RUN python3 -c 'import matplotlib.pyplot'
EXPOSE 49999
CMD ["python3", "/opt/code-interpreter/server.py"]
