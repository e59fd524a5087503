pub fn print_yaml(objects: &[serde_json::Value]) -> anyhow::Result<()> {
    for object in objects {
        print!("---\n{}", serde_saphyr::to_string(object)?);
    }
    Ok(())
}
