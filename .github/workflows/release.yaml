name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  tag:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: scripts/check-tag "$GITHUB_REF_NAME"

  image:
    needs: tag
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
      - name: Build and push
        env:
          ARCH: ${{ matrix.arch }}
          TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker build --tag "$image" .
          docker push "$image"

  cli:
    needs: tag
    strategy:
      matrix:
        include:
          # Linked with musl, the CLI runs on Linux systems that are older than the runner.
          - {name: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {name: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {name: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update && sudo apt-get install -y musl-tools
          echo TARGET_CC=musl-gcc >>"$GITHUB_ENV"
      - name: Build
        env:
          NAME: ${{ matrix.name }}
          TARGET: ${{ matrix.target }}
        run: |
          rustup default 1.95
          rustup target add "$TARGET"
          repository=$(tr '[:upper:]' '[:lower:]' <<<"ghcr.io/$GITHUB_REPOSITORY")
          SPILLWAY_IMAGE_REPOSITORY=$repository cargo build --release --locked --target "$TARGET"
          built=target/$TARGET/release
          "$built/spillway" invite check --network tunnel --dry-run | grep -F "$repository:${GITHUB_REF_NAME#v}"
          ln -s spillway "$built/kubectl-spillway"
          tar -czf "spillway-$NAME.tar.gz" LICENSE -C "$built" spillway kubectl-spillway
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: spillway-*.tar.gz

  publish:
    needs: [image, cli]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Join the images, and publish the chart and the CLI
        run: |
          repository="ghcr.io/${GITHUB_REPOSITORY,,}" version="${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$repository:$version" "$repository:$version-amd64" "$repository:$version-arm64"
          sed -i "s|repository: spillway|repository: $repository|" charts/spillway/values.yaml
          helm package charts/spillway --version "$version" --app-version "$version" --destination dist
          helm push "dist/spillway-$version.tgz" "oci://${repository%/*}/charts"
          (cd dist && sha256sum -- *gz >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
