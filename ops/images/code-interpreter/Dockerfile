# The image that E2B's code interpreter SDK starts: berm's server over Jupyter's Python kernel.
FROM default
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        python3-ipykernel python3-jupyter-client python3-matplotlib python3-numpy python3-pandas \
    && apt-get clean
# Otherwise the first plot in each sandbox would build Matplotlib's list of fonts.
RUN python3 -c 'import matplotlib.pyplot'
RUN useradd --create-home --shell /bin/bash user
# As on E2B, commands run as `user` and cells run as root. This rule makes sudo pass on the sandbox's variables.
COPY --chmod=440 <<END /etc/sudoers.d/code-interpreter
Defaults!/usr/bin/python3 !env_reset, !env_check, !env_delete, !secure_path
END
COPY *.py /opt/code-interpreter/
USER user
WORKDIR /home/user
EXPOSE 49999
CMD ["sudo", "--set-home", "/usr/bin/python3", "/opt/code-interpreter/server.py"]
