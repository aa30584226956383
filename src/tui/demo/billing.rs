//! The demo's last step: a migration goes through the risk gate, and a refund is held where it leaves its VM.

use std::net::Ipv4Addr;

use axum::Router;
use axum::routing::post;
use tokio::net::TcpListener;

use super::Stage;
use crate::model::*;
use crate::tui::message::Cue;

/// The demo's configuration leads this name to the host's loopback.
pub const PAYMENTS_HOST: &str = "pay.example";

pub const POLICY: &str = r#"
delay = "10s"

[[request]]
host = "pay.example"
method = "POST"
path = "/v1/refunds"
risk = "critical"
reason = "moves money"
compensate = './charge-again "$TORPOR_REPLY"'
"#;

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
wget -Y off -qO- --post-data "order=$1&amount=$2&reason=charged+twice" "$PAYMENTS/v1/refunds"
END
cat > charge-again <<'END'
#!/bin/sh -e
wget -Y off -qO- --post-data "$1" "$PAYMENTS/v1/charges"
END
chmod +x migrate refund charge-again
"#;

/// Stands in for a payment provider, on the host's loopback, so that the demo needs no network.
pub struct Payments(TcpListener);

impl Payments {
    pub async fn open() -> Result<Self> {
        Ok(Self(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on the loopback")?))
    }

    /// What the VM that makes payments is created with.
    pub fn settings_for_client(&self) -> Result<CreateRequest> {
        let to = Destination { host: PAYMENTS_HOST.parse()?, port: self.0.local_addr()?.port() };
        let env = [("PAYMENTS".into(), format!("http://{to}"))].into();
        Ok(CreateRequest { env, allow: vec![to.into()], ..CreateRequest::default() })
    }

    /// Answers each payment with its own details.
    pub async fn serve(self) {
        let _ = axum::serve(self.0, Router::new().fallback(post(async |details: String| details))).await;
    }
}

pub async fn ask(stage: &Stage, vm: &VmId) -> Result<()> {
    stage.say("billing-bot asks to run a migration. It gets a snapshot, a test restore and a dry run in an offline fork.").await;
    let (client, vm) = (&stage.client, &vm.clone().into());
    let shell = |line: &str| CommandSpec {
        argv: ["sh", "-ec", line].map(String::from).into(),
        ..CommandSpec::default()
    };
    let mut output = client.exec(vm, &shell(WORKSPACE)).await?.output;
    while output.recv().await.is_some() {}
    let migration = ActRequest {
        command: vec!["./migrate up".into()],
        reason: Some("invoices need a currency".into()),
        ..ActRequest::default()
    };
    let migration = client.act_until(vm, &migration, Until::Prepared).await?.id;

    stage.say("It also sends a refund, and asks nobody. The host opens every connection, and holds that request.").await;
    let mut changes = client.changes().await?;
    let mut refunding = client.exec(vm, &shell("./refund 1182 4000")).await?;
    let refund = loop {
        tokio::select! {
            event = changes.next() => match event?.change {
                Change::Action(action) if action.request.is_some() && action.state == ActionState::Pending => break action.id,
                _ => {}
            },
            printed = refunding.output.recv() => if printed.is_none() {
                return Err(Error::failed("the refund was not held"));
            },
        }
    };
    drop(changes);
    stage.say("Both wait for your key, with the evidence below. The refund goes to a stand-in on this host, and can be cancelled for 10s.").await;
    for id in [&migration, &refund] {
        client.action_until(id, Until::Ended).await?;
    }
    stage.cue(Cue::Step { number: 0, of: 0, title: "That is Torpor" }).await;
    stage.say("The fleet is yours: open a shell, fork, roll back. Quitting removes it all. For a fleet that lasts, run: torpor").await;
    Ok(())
}
