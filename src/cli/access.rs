#[derive(clap::Args)]
pub struct Access {
    #[arg(long, global = true, default_value = "spillway-system")]
    pub operator_namespace: String,
}
impl Access {
    pub async fn config(&self) -> anyhow::Result<kube::Config> {
        Ok(kube::Config::infer().await?)
    }
}
