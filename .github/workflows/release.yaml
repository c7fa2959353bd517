# A tag vVERSION publishes the image REGISTRY/berth:VERSION for amd64 and arm64, the chart oci://REGISTRY/charts/berth,
# and a release with the chart and the command line. It needs the variable REGISTRY, as HOST/OWNER in lower case. The
# secrets REGISTRY_USER and REGISTRY_PASSWORD are for a registry that does not take the workflow's own token.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag, the crates and the chart agree
        run: |
          fail() { echo "::error::$*" && exit 1; }
          version=${GITHUB_REF_NAME#v}
          [[ $REGISTRY == */* ]] || fail "set the repository's variable REGISTRY to HOST/OWNER"
          grep -qxF "version = \"$version\"" Cargo.toml || fail "set version in Cargo.toml to $version"
          for key in version appVersion; do
            grep -qxF "$key: $version" deploy/chart/Chart.yaml || fail "set $key in Chart.yaml to $version"
          done

  test:
    needs: version
    uses: ./.github/workflows/ci.yaml

  build:
    needs: test
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the image and the command line
        run: |
          docker build --file deploy/Dockerfile --tag "$REGISTRY/berth:${GITHUB_REF_NAME#v}-$ARCH" .
          docker build --file deploy/Dockerfile --target cli --output "$RUNNER_TEMP/cli" .
          ln -s berth "$RUNNER_TEMP/cli/kubectl-berth"
          "$RUNNER_TEMP/cli/kubectl-berth" --version
          tar -czf "berth-${GITHUB_REF_NAME#v}-linux-$ARCH.tar.gz" LICENSE -C "$RUNNER_TEMP/cli" berth kubectl-berth
      - name: Push the image
        env:
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          docker push "$REGISTRY/berth:${GITHUB_REF_NAME#v}-$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: cli-${{ matrix.arch }}
          path: berth-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: cli-*
          path: dist
          merge-multiple: true
      - name: Join the two images, and push the chart
        env:
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          image=$REGISTRY/berth:${GITHUB_REF_NAME#v}
          docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          chart=$(hack/package "$REGISTRY/berth" dist)
          helm push "$chart" "oci://$REGISTRY/charts"
      - name: Make the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- *.tgz *.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- *
