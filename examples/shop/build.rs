fn main() {
    clove_build::generate();
}
