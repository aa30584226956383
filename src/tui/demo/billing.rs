//! The demo's last step: a migration and a refund go through the risk gate.

use std::net::Ipv4Addr;

use axum::Router;
use axum::extract::RawQuery;
use axum::routing::get;
use tokio::net::TcpListener;

use super::Stage;
use crate::model::*;
use crate::tui::message::Cue;

const GUEST_PORT: u16 = 8443;

const WORKSPACE: &str = r#"
cat > schema.sql <<'END'
CREATE TABLE invoices (
  id INTEGER PRIMARY KEY,
  legacy_id TEXT,
  amount NUMERIC NOT NULL
);
END
cat > migrate <<'END'
#!/bin/sh -e
sed -i 's/legacy_id TEXT/currency TEXT NOT NULL/' schema.sql
echo "invoices: dropped legacy_id, added currency"
END
cat > refund <<'END'
#!/bin/sh -e
wget -Y off -qO- "http://127.0.0.1:8443/$(basename "$0")?order=$2&amount=$4"
END
cp refund charge
chmod +x migrate refund charge
"#;

/// Stands in for a payment provider, on the host's loopback, so that the demo needs no network.
pub struct Payments(TcpListener);

impl Payments {
    pub async fn open() -> Result<Self> {
        Ok(Self(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on the loopback")?))
    }

    pub fn forward(&self) -> Result<Forward> {
        Ok(Forward { guest_port: GUEST_PORT, to: self.0.local_addr()?.into() })
    }

    pub async fn serve(self) {
        let accept = async |RawQuery(query): RawQuery| format!("accepted {}\n", query.unwrap_or_default());
        let _ = axum::serve(self.0, Router::new().fallback(get(accept))).await;
    }
}

pub async fn ask(stage: &Stage, vm: &VmId) -> Result<()> {
    stage.say("billing-bot asks for a migration and a refund. Each gets a snapshot, a test restore and a dry run in an offline fork.").await;
    let (client, vm) = (&stage.client, &vm.clone().into());
    let spec =
        CommandSpec { argv: ["sh", "-ec", WORKSPACE].map(String::from).into(), ..CommandSpec::default() };
    let mut output = client.exec(vm, &spec).await?.output;
    while output.recv().await.is_some() {}

    let request = |command: &str, reason: &str| ActRequest {
        command: vec![command.into()],
        reason: Some(reason.into()),
        ..ActRequest::default()
    };
    let migration = request("./migrate up", "invoices need a currency");
    let refund = ActRequest {
        compensate: Some("./charge --order 1182 --amount 40.00".into()),
        ..request("./refund --order 1182 --amount 40.00", "the customer was charged twice")
    };
    let mut asked = Vec::new();
    for request in [migration, refund] {
        asked.push(client.act_until(vm, &request, Until::Prepared).await?.id);
    }
    stage.say("Both wait for your key, with the evidence below. The refund goes to a stand-in on this host, and can be cancelled for 10s.").await;
    for id in &asked {
        client.action_until(id, Until::Ended).await?;
    }
    stage.cue(Cue::Step { number: 0, of: 0, title: "That is Torpor" }).await;
    stage.say("The fleet is yours: open a shell, fork, roll back. Quitting removes it all. For a fleet that lasts, run: torpor").await;
    Ok(())
}
