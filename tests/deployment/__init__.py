"""`make deploy-check`: what is in deploy/, and the status page, with the tools that .ci/tools installs."""
